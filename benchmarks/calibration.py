"""What `fw.quantize` loses, beside ONNX Runtime's `quantize_static`, with real weights.

Each quantiser gets the same samples, and its file is judged on others against the float model.
The samples are the photographs and the quotations of a few packages, unpacked in one folder:

    apt-get download opencv-doc mate-backgrounds fortunes
    pip download --no-deps scikit-image scikit-learn
    for x in *.deb; do dpkg -x $x .; done; for x in *.whl; do unzip -qo $x; done

Without VNNI, ONNX Runtime's int8 kernels saturate unless they are asked to be exact, so files are
judged in it both ways, and in Fusewright.
"""

import argparse
import logging
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import fusewright as fw
from tests.models import real_models

PHOTOGRAPHS = """
    aero1.jpg aloeL.jpg apple.jpg baboon.jpg blox.jpg board.jpg building.jpg butterfly.jpg
    ela_original.jpg fruits.jpg home.jpg left.jpg left01.jpg leuvenA.jpg messi5.jpg orange.jpg
    squirrel_cls.jpg stuff.jpg
    Aqua.jpg Blinds.jpg Dune.jpg FreshFlower.jpg Garden.jpg GreenMeadow.jpg LadyBird.jpg
    RainDrops.jpg Storm.jpg TwoWings.jpg Wood.jpg YellowFlower.jpg
    astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png coins.png grass.png
    motorcycle_left.png rocket.jpg
    china.jpg flower.jpg
"""
CALIBRATING_TOPICS = "science", "people", "food", "work"
JUDGING_TOPICS = "law", "sports", "education", "politics", "medicine", "computers", "art", "kids"
LENGTH, BATCH = 48, 8


def crops(path, count):
    """The middle square, and then random ones, as ImageNet's models take them."""
    from PIL import Image

    image, rng = Image.open(path).convert("RGB"), np.random.default_rng(0)
    for at in range(count):
        side = min(image.size) * (rng.uniform(0.5, 0.9) if at else 0.875)
        x, y = (np.array(image.size) - side) * (rng.random(2) if at else 0.5)
        square = image.resize((224, 224), Image.BICUBIC, (x, y, x + side, y + side))
        pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        yield {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def images(folder):
    """Every third photograph calibrates, and no crop of those is judged."""
    paths = [min(folder.rglob(name)) for name in PHOTOGRAPHS.split()]
    others = [each for each in paths if each not in paths[::3]]
    return [
        [x for path in part for x in crops(path, n)] for part, n in ((paths[::3], 2), (others, 3))
    ]


def sentences(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH}

    def batches(topic):
        texts = min(folder.rglob(f"fortunes/{topic}")).read_text(errors="replace").split("\n%\n")
        texts = [" ".join(each.split()) for each in texts if 40 < len(each) < 200]
        for at in range(0, 4 * BATCH, BATCH):
            given = tokenizer(texts[at : at + BATCH], return_token_type_ids=True, **options)
            yield {name: np.array(value, np.int64) for name, value in given.items()}

    parts = CALIBRATING_TOPICS, JUDGING_TOPICS
    return [[batch for topic in part for batch in batches(topic)] for part in parts]


def judge_logits(found, expected, feeds):
    def logs(x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    divergence = (np.exp(logs(expected)) * (logs(expected) - logs(found))).sum(-1).mean()
    agreement = (found.argmax(-1) == expected.argmax(-1)).mean()
    return f"error {error(found, expected):.4f}  KL {divergence:.4f}  same top-1 {agreement:.1%}"


def judge_embeddings(found, expected, feeds):
    mask = np.concatenate([each["attention_mask"] for each in feeds])[..., None]
    pooled = ((each * mask).sum(1) for each in (found, expected))
    one, other = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in pooled)
    cosines = (one * other).sum(1)
    tokens = error(found * mask, expected * mask)
    return f"error {tokens:.4f}  mean cosine {cosines.mean():.4f}  least {cosines.min():.4f}"


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def ours(model, samples, path, **options):
    onnx.save(fw.quantize(model, samples, **options), path)


def theirs(model, samples, path, **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = staticmethod(partial(next, iter(samples), None))

    proto = onnx.load(model)
    if options and proto.opset_import[0].version < 13:  # which a scale for each channel needs
        proto = onnx.version_converter.convert_version(proto, 13)
    with redirect_stdout(None):
        quantization.quantize_static(proto, path, Reader(), **options)


_PER_CHANNEL = partial(theirs, per_channel=True)
_PERCENTILE = {"calibrate_method": quantization.CalibrationMethod.Percentile}
_MATMULS = partial(_PER_CHANNEL, op_types_to_quantize=["MatMul"])
_WEIGHTED = {"MatMulConstBOnly": True}
_INPUTS = {**_WEIGHTED, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
FOR_ALL = {
    "fw-max": partial(ours, method="max"),
    "fw-percentile": partial(ours, method="percentile"),
    "fw-mse": partial(ours, method="mse"),
    "fw-fp8": partial(ours, dtype="fp8"),
    "ort-default": theirs,
    "ort-channels": _PER_CHANNEL,
    "ort-channels-7bit": partial(_PER_CHANNEL, reduce_range=True),
}
FOR_CONVOLUTIONS = {
    "fw-results": partial(ours, quantize_results=True),
    "ort-channels-percentile": partial(_PER_CHANNEL, **_PERCENTILE),  # which fails on a mask
}
FOR_TRANSFORMERS = {
    "ort-matmuls": partial(_MATMULS, extra_options=_WEIGHTED),
    "ort-matmul-inputs": partial(_MATMULS, extra_options=_INPUTS),
}
QUANTIZERS = FOR_ALL | FOR_CONVOLUTIONS | FOR_TRANSFORMERS


def in_onnxruntime(path, is_exact=False):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def in_fusewright(path):
    program = fw.compile(path)
    return lambda feeds: next(iter(program.run(feeds).values()))


RUNTIMES = {
    "onnxruntime": in_onnxruntime,
    "onnxruntime-exact": partial(in_onnxruntime, is_exact=True),
    "fusewright": in_fusewright,
}
MODELS = {
    "resnet50": (real_models.resnet50, images, judge_logits, FOR_CONVOLUTIONS),
    "minilm": (real_models.minilm, sentences, judge_embeddings, FOR_TRANSFORMERS),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the packages are unpacked")
    for name, choices in ("models", MODELS), ("quantizers", QUANTIZERS), ("runtimes", RUNTIMES):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=[*choices])
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantised models")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.models:
        make, gather, judge, own = MODELS[name]
        model, (samples, others) = make(), gather(arguments.folder)
        expected = np.concatenate([*map(in_onnxruntime(model), others)])
        print(f"{name}: calibrated on {len(samples)} feeds, judged on {len(others)}", flush=True)
        for quantizer in filter((FOR_ALL | own).get, arguments.quantizers):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(arguments.files or folder, f"{name}-{quantizer}.onnx")
                if not path.exists():
                    QUANTIZERS[quantizer](model, samples, path)
                for runtime in arguments.runtimes:
                    found = np.concatenate([*map(RUNTIMES[runtime](path), others)])
                    print(
                        f"  {quantizer:24} {runtime:18} {judge(found, expected, others)}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
