"""Real models as ONNX Runtime quantises them: python -m tests.models.quantized_models NAME...

They are calibrated on seeded inputs, so they serve for code and speed, and not for accuracy.
"""

import argparse
import importlib.util
import os
import tempfile
from pathlib import Path

import numpy as np

from tests.models import real_models

FORMS = ("qdq", "qdq_per_channel_u8", "operators", "dynamic")


def quantize(source, path, feeds, form="qdq", **options):
    """`qdq` is `quantize_static` with its defaults: int8 with zero points, and a scale a tensor."""
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    unsigned = {"per_channel": True, "activation_type": q.QuantType.QUInt8}
    if form == "dynamic":
        q.quantize_dynamic(source, path, **options)
    else:
        static = {"qdq": {}, "operators": {"quant_format": q.QuantFormat.QOperator, **unsigned}}
        q.quantize_static(source, path, Reader(), **static.get(form, unsigned) | options)
    return path


def yolov8():
    """The detector in the `nudenet` wheel, or the file that `YOLOV8_MODEL` names."""
    if path := os.environ.get("YOLOV8_MODEL"):
        return Path(path)
    if not (package := importlib.util.find_spec("nudenet")):
        raise FileNotFoundError("YOLOv8 is missing; pip install --no-deps nudenet")
    return Path(package.origin).parent / "320n.onnx"


def yolov8_feeds():
    return {"images": np.random.default_rng(0).random((1, 3, 320, 320), np.float32)}


def bert_feeds():
    return real_models.token_feeds(128, 30000)


MODELS = {
    "resnet50": (real_models.resnet50, real_models.image_feeds),
    "yolov8": (yolov8, yolov8_feeds),
    "bert": (real_models.bert, bert_feeds),
}


def quantized(name, form="qdq"):
    """Its path, and feeds for it."""
    source, feeds = MODELS[name]
    path = real_models.cache_folder() / f"{name}_{form}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            quantize(source(), Path(folder, path.name), feeds(), form).replace(path)
    return path, feeds()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Quantises models, and prints their paths.")
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS[:1])
    arguments = parser.parse_args()
    for each in arguments.names:
        print(*(quantized(each, form)[0] for form in arguments.forms))
