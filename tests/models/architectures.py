"""Well-known architectures with seeded weights: their real widths, and few of each block.

Each maker gives a module and its inputs. Those from transformers go through PyTorch's default
exporter, and the others through its TorchScript exporter, which spells many things another way.
"""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

_VOCABULARY = 5003  # the real ones only make the files large
_EAGER = {"attn_implementation": "eager"}  # the exporter fails on SDPA with a learnt bias


def _image(side=224, batch=1):
    return torch.randn(batch, 3, side, side)


def _tokens(length, batch=1):
    return torch.randint(5, _VOCABULARY, (batch, length))


def _padded_tokens(length):
    mask = torch.arange(length) < torch.tensor([[length], [length // 3]])
    return {"input_ids": _tokens(length, 2), "attention_mask": mask.long()}


class FromConfig(nn.Module):
    """The first output of a transformers model, from inputs in the order of `names`."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _from_config(head, family, inputs, **sizes):
    config = transformers.AutoConfig.for_model(family, **sizes)
    config.use_cache = False
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    return FromConfig(model, list(inputs)), inputs


def _classifier(family, batch=1, **sizes):
    inputs = {"pixel_values": _image(batch=batch)}
    return _from_config("ForImageClassification", family, inputs, num_labels=1000, **sizes)


def _text(head, family, inputs, **sizes):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _from_config(head, family, inputs, vocab_size=_VOCABULARY, **special, **sizes)


def resnet():
    return _classifier("resnet", depths=[2, 1], hidden_sizes=[256, 512])


def regnet():
    return _classifier("regnet", depths=[1, 1], hidden_sizes=[128, 192], layer_type="y")


def efficientnet():
    blocks = {"in_channels": [32, 16, 24], "out_channels": [16, 24, 40], "strides": [1, 2, 2]}
    blocks |= {"kernel_sizes": [3, 3, 5], "expand_ratios": [1, 6, 6]}
    scale = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return _classifier("efficientnet", num_block_repeats=[1, 1, 1], **blocks, **scale)


def convnext():
    sizes = {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [96, 192]}
    return _classifier("convnext", layer_scale_init_value=0.5, **sizes)


def vit():
    return _classifier("vit", batch=2, num_hidden_layers=1)


def swin():
    return _classifier("swin", depths=[2, 1], num_heads=[3, 6], **_EAGER)


def segformer():
    sizes = {"depths": [1, 1], "hidden_sizes": [32, 64], "num_attention_heads": [1, 2]}
    sizes |= {"num_encoder_blocks": 2, "num_labels": 150}
    inputs = {"pixel_values": _image(256)}
    return _from_config("ForSemanticSegmentation", "segformer", inputs, **sizes)


def bert():
    return _text("", "bert", _padded_tokens(128), num_hidden_layers=1)


def deberta():
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    positions |= {"position_buckets": 256, "norm_rel_ebd": "layer_norm"}
    return _text("", "deberta-v2", _padded_tokens(100), num_hidden_layers=1, **sizes, **positions)


def gpt2():
    return _text("ForCausalLM", "gpt2", {"input_ids": _tokens(75)}, n_layer=1)


def llama():
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5}
    return _text("ForCausalLM", "llama", _padded_tokens(96), **sizes, **heads)


def qwen3():
    """So few tokens that its products are matvecs."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    return _text("ForCausalLM", "qwen3", {"input_ids": _tokens(7)}, **sizes, **heads)


def t5():
    inputs = {"input_ids": _tokens(90), "decoder_input_ids": _tokens(20)}
    sizes = {"num_layers": 1, "feed_forward_proj": "gated-gelu"}
    return _text("ForSeq2SeqLM", "t5", inputs, **sizes, **_EAGER)


def whisper():
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _tokens(4)}
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
    return _text("", "whisper", inputs, **sizes)


def wav2vec2():
    sizes = {"conv_dim": [512] * 3, "conv_stride": [5, 4, 4], "conv_kernel": [10, 3, 2]}
    inputs = {"input_values": torch.randn(1, 8000)}
    return _from_config("ForCTC", "wav2vec2", inputs, num_hidden_layers=1, **sizes)


def _conv(given, made, size=1, stride=1, groups=1, then=nn.ReLU):
    padding = (size // 2) if isinstance(size, int) else tuple(each // 2 for each in size)
    conv = nn.Conv2d(given, made, size, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(made), then())


def _head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


class _Wired(nn.Module):
    """A block that is a function of its input and of its parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _branches(*parts):
    return _Wired(lambda x, *parts: torch.cat([part(x) for part in parts], 1), *parts)


def _residual(*layers):
    return _Wired(lambda x, body: x + body(x), nn.Sequential(*layers))


def densenet():
    def activated(given, made, size):
        conv = nn.Conv2d(given, made, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(given), nn.ReLU(), conv)

    def dense(x, *layers):
        features = [x]
        for layer in layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    layers = (
        nn.Sequential(activated(given, 128, 1), activated(128, 32, 3))
        for given in range(64, 256, 32)
    )
    stem = _conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)
    transition = activated(256, 128, 1), nn.AvgPool2d(2)
    return nn.Sequential(*stem, _Wired(dense, *layers), *transition, _head(128)), {"x": _image()}


def yolov8():
    """A C2f block, pooling at three scales, one step of the neck, and the decoding of boxes."""

    def conv(*sizes):
        return _conv(*sizes, then=nn.SiLU)

    def c2f(x, first, last, *bottlenecks):
        pieces = list(first(x).chunk(2, 1))
        for bottleneck in bottlenecks:
            pieces.append(bottleneck(pieces[-1]))
        return last(torch.cat(pieces, 1))

    def pooled(x, first, last):
        pieces = [first(x)]
        for _ in range(3):
            pieces.append(F.max_pool2d(pieces[-1], 5, 1, 2))
        return last(torch.cat(pieces, 1))

    def detect(fine, down, neck, fine_head, coarse_head):
        coarse = down(fine)
        fine = neck(torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1))
        found = torch.cat([fine_head(fine).flatten(2), coarse_head(coarse).flatten(2)], 2)
        bins, classes = found.split((64, 80), 1)
        shares = bins.view(1, 4, 16, -1).transpose(2, 1).softmax(1)
        near, far = F.conv2d(shares, torch.arange(16.0).view(1, 16, 1, 1))[:, 0].chunk(2, 1)
        return torch.cat([(far - near) / 2, far + near, classes.sigmoid()], 1)

    bottlenecks = (_residual(conv(64, 64, 3), conv(64, 64, 3)) for _ in range(2))
    block = _Wired(c2f, conv(128, 128), conv(256, 128), *bottlenecks)
    down = nn.Sequential(conv(128, 256, 3, 2), _Wired(pooled, conv(256, 128), conv(512, 256)))
    head = _Wired(detect, down, conv(384, 128), nn.Conv2d(128, 144, 1), nn.Conv2d(256, 144, 1))
    return nn.Sequential(conv(3, 16, 3, 2), conv(16, 128, 3, 2), block, head), {"x": _image(160)}


def mobilenet():
    """One block of version 2, and one of version 3."""
    second = _conv(24, 144, then=nn.ReLU6), _conv(144, 144, 3, groups=144, then=nn.ReLU6)
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(72, 24, 1), nn.ReLU(), nn.Conv2d(24, 72, 1)
    model = nn.Sequential(
        _conv(3, 24, 3, 2, then=nn.Hardswish),
        _residual(*second, _conv(144, 24, then=nn.Identity)),
        _conv(24, 72, then=nn.Hardswish),
        _conv(72, 72, 5, 2, 72, then=nn.Hardswish),
        _Wired(lambda x, gate: x * F.hardsigmoid(gate(x)), nn.Sequential(*squeeze)),
        _conv(72, 40, then=nn.Identity),
        _head(40),
    )
    return model, {"x": _image(112)}


def inception():
    """A block with factored filters, and SqueezeNet's fire module."""
    block = _branches(
        _conv(192, 64),
        nn.Sequential(_conv(192, 48), _conv(48, 64, 5)),
        nn.Sequential(_conv(192, 64), _conv(64, 96, (1, 7)), _conv(96, 96, (7, 1))),
        nn.Sequential(nn.AvgPool2d(3, 1, 1), _conv(192, 32)),
    )
    fire = _conv(256, 32), _branches(_conv(32, 128), _conv(32, 128, 3))
    stem = _conv(3, 192, 3, 2), nn.MaxPool2d(3, 2, ceil_mode=True)
    return nn.Sequential(*stem, block, *fire, _head(256)), {"x": _image(139)}


def shufflenet():
    def shuffled(x):
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def unit(x, body):
        kept, changed = shuffled(x).chunk(2, 1)
        return torch.cat([kept, body(changed)], 1)

    def body(given, stride):
        depthwise = _conv(58, 58, 3, stride, 58, then=nn.Identity)
        return nn.Sequential(_conv(given, 58), depthwise, _conv(58, 58))

    short = nn.Sequential(_conv(24, 24, 3, 2, 24, then=nn.Identity), _conv(24, 58))
    units = (_Wired(unit, body(58, 1)) for _ in range(3))
    layers = _conv(3, 24, 3, 2), _branches(short, body(24, 2)), *units, _conv(116, 1024)
    return nn.Sequential(*layers, _head(1024)), {"x": _image(112, batch=2)}


def unet():
    """As in diffusion models, but for a transposed convolution on the way up."""

    def layer(given, made):
        return nn.GroupNorm(32, given), nn.SiLU(), nn.Conv2d(given, made, 3, padding=1)

    def attend(x, projections):
        q, k, v = projections(x).flatten(2).unflatten(1, (3, 8, 40)).transpose(3, 4).unbind(1)
        return x + F.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(x.shape)

    low = nn.Conv2d(320, 320, 3, 2, 1), _Wired(attend, nn.Conv2d(320, 960, 1))
    skip = _branches(nn.Identity(), nn.Sequential(*low, nn.ConvTranspose2d(320, 320, 2, 2)))
    layers = nn.Conv2d(4, 320, 3, padding=1), _residual(*layer(320, 320)), skip, *layer(640, 4)
    return nn.Sequential(*layers), {"x": torch.randn(1, 4, 32, 32)}


def lstm():
    parts = nn.Embedding(_VOCABULARY, 300), nn.LSTM(300, 256, bidirectional=True), nn.Linear(512, 9)
    model = _Wired(lambda x, embed, layer, tags: tags(layer(embed(x.t()))[0]), *parts)
    return model, {"x": _tokens(24, batch=3)}


def build(name):
    """A module as training might have left it, and its inputs."""
    torch.manual_seed(0)
    module, inputs = globals()[name]()
    module.eval()
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.reset_parameters()
            norm.train().momentum = 1.0
        # Biases start as zeros and gains as ones, which an exporter would drop or merge.
        for vector in (each for each in module.parameters() if each.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)
        module(*inputs.values())  # gives the norms their statistics
    return module.eval(), inputs


def export(name, path):
    """Writes the model, and gives its feeds."""
    transformers.logging.set_verbosity_error()
    module, inputs = build(name)
    dynamo = isinstance(module, FromConfig)
    options = {"external_data": False} if dynamo else {"opset_version": 17}
    options |= {"input_names": list(inputs), "output_names": ["y"], "verbose": False}
    torch.onnx.export(module, tuple(inputs.values()), str(path), dynamo=dynamo, **options)
    return {name: value.numpy() for name, value in inputs.items()}
