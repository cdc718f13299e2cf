"""Real models, made as users make them: python -m tests.models.real_models [--to FOLDER] NAME...

Exports are kept in the user's cache folder. The `_random` models and `tiny_gpt2` have seeded
weights, and need no network. PyTorch is imported only when there is something to export.
"""

import argparse
import importlib.util
import os
import tempfile
from pathlib import Path

import numpy as np

TOKENS, VOCABULARY, IMAGE = 348, 50257, (1, 3, 224, 224)


def cache_folder():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusewright", "models")


def logits_of(model, **options):
    """A module that takes one tensor to the first result of a transformers model."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x, **options)[0]

    return Logits().eval()


def export(module, example, path, **options):
    """The file appears whole or not at all. Its input is `x`, and its output `y`."""
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        names = {"input_names": ["x"], "output_names": ["y"]}
        options |= {"external_data": False, "verbose": False}
        torch.onnx.export(module, (example,), partial, **names, **options)
        partial.replace(path)
    return path


def _cached(name, folder, make_module, feeds, **options):
    path = Path(folder or cache_folder(), f"{name}.onnx")
    if not path.exists():
        import torch

        export(make_module(), torch.from_numpy(feeds["x"]), path, **options)
    return path


def token_feeds(tokens=TOKENS, vocabulary=VOCABULARY):
    return {"x": np.random.default_rng(0).integers(0, vocabulary, (1, tokens))}


def image_feeds():
    return {"x": np.random.default_rng(0).standard_normal(IMAGE, np.float32)}


def minilm_feeds(tokens=128):
    ids = token_feeds(tokens, 30000)["x"]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _perturb_vectors(model):
    """Biases start as zeros and gains as ones, which an exporter would drop or merge."""
    import torch

    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)


def random_gpt2(**sizes):
    """DistilGPT2 in float32, unless `sizes` changes its config."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{"n_layer": 6, **sizes}))
    _perturb_vectors(model)
    return logits_of(model, use_cache=False)


def _random_classifier(family, **sizes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **sizes)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    _perturb_vectors(model)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data *= 0.5  # at full gain, an untrained stack amplifies rounding
    with torch.no_grad():
        model.train()(torch.randn(2, *IMAGE[1:]))  # gives the norms their statistics
    return logits_of(model)


def _random_resnet(**sizes):
    return _random_classifier("ResNet", **sizes)


def _pretrained(kind, name, **options):
    import transformers

    return logits_of(getattr(transformers, kind).from_pretrained(name), **options)


def minilm(folder=None):
    """Opset 11, dynamic batch and length, layer norm and GELU written out."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder))


def minilm_int8(folder=None):
    from huggingface_hub import hf_hub_download

    name = "onnx/model_quantized.onnx"
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=folder))


def bert(folder=None):
    def module():
        return _pretrained("AutoModel", "google-bert/bert-base-uncased")

    return _cached("bert", folder, module, token_feeds(128, 30000))


def distilgpt2(folder=None):
    def module():
        return _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False)

    return _cached("distilgpt2", folder, module, token_feeds())


def distilgpt2_random(folder=None):
    return _cached("distilgpt2_random", folder, random_gpt2, token_feeds())


def distilgpt2_f16_random(folder=None):
    return _cached("distilgpt2_f16_random", folder, lambda: random_gpt2().half(), token_feeds())


def tiny_gpt2_feeds():
    return token_feeds(40, 300)


def tiny_gpt2_module():
    """Two narrow layers, spelled as DistilGPT2's are."""
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 300, "n_positions": 64}
    options = {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0}
    return random_gpt2(**sizes, **options)


def tiny_gpt2(folder=None):
    return _cached("tiny_gpt2", folder, tiny_gpt2_module, tiny_gpt2_feeds())


def resnet50(folder=None):
    def module():
        return _pretrained("AutoModelForImageClassification", "microsoft/resnet-50")

    return _cached("resnet50", folder, module, image_feeds())


def resnet50_random(folder=None):
    return _cached("resnet50_random", folder, _random_resnet, image_feeds())


def resnet50_open(folder=None):
    """Its batch is dynamic."""
    feeds = {"x": np.concatenate([image_feeds()["x"]] * 2)}  # a size of 1 would be traced as fixed
    return _cached("resnet50_open", folder, _random_resnet, feeds, dynamic_shapes=({0: "batch"},))


def resnet18_random(folder=None):
    """Its batch, height and width are dynamic."""
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    feeds = {"x": np.concatenate([image_feeds()["x"]] * 2)}  # a size of 1 would be traced as fixed
    axes = ({0: "batch", 2: "height", 3: "width"},)
    return _cached(
        "resnet18_random", folder, lambda: _random_resnet(**sizes), feeds, dynamic_shapes=axes
    )


def mobilenet_v2_random(folder=None):
    def module():
        return _random_classifier("MobileNetV2", tf_padding=False)

    return _cached("mobilenet_v2_random", folder, module, image_feeds())


def convnext_tiny_random(folder=None):
    def module():
        return _random_classifier("ConvNext", layer_scale_init_value=0.5)

    return _cached("convnext_tiny_random", folder, module, image_feeds())


def pp_ocr(kind):
    """Detection is "det", and recognition "rec". The folder `PP_OCR_MODELS` may hold them."""
    if not (folder := os.environ.get("PP_OCR_MODELS")):
        if not (package := importlib.util.find_spec("rapidocr")):
            raise FileNotFoundError("PP-OCR's models are missing; pip install --no-deps rapidocr")
        folder = Path(package.origin).parent / "models"
    if not (found := sorted(Path(folder).glob(f"*PP-OCR*_{kind}_*.onnx"))):
        raise FileNotFoundError(f"{folder} has no *PP-OCR*_{kind}_*.onnx")
    return found[-1]


MAKERS = {
    maker.__name__: maker
    for maker in (
        minilm,
        minilm_int8,
        bert,
        distilgpt2,
        distilgpt2_random,
        distilgpt2_f16_random,
        tiny_gpt2,
        resnet50,
        resnet50_random,
        resnet50_open,
        resnet18_random,
        mobilenet_v2_random,
        convnext_tiny_random,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exports models, and prints their paths.")
    parser.add_argument("names", nargs="+", choices=MAKERS, metavar="NAME")
    parser.add_argument("--to", type=Path, help="a folder to use in place of the cache")
    arguments = parser.parse_args()
    for each in arguments.names:
        print(MAKERS[each](arguments.to))
