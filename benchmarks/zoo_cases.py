"""The models and operations of zoo.py. Each is made on the default device, with random weights.

A model is a module, its arguments by name, and the type to run it in. An operation is a function
and its arguments.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def from_hub(kind, **sizes):
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def text(kind, batch, length, dtype, **sizes):
    given = {"input_ids": torch.randint(5, 1000, (batch, length))}
    if kind == "t5":
        given["decoder_input_ids"] = torch.randint(5, 1000, (batch, length // 4))
    return from_hub(kind, use_cache=False, **sizes), given, dtype


def image(name, batch, **options):
    import timm

    return timm.create_model(name, **options), {"x": torch.randn(batch, 3, 224, 224)}, HALF


def pixels(kind, batch, side=224, **sizes):
    return from_hub(kind, **sizes), {"pixel_values": torch.randn(batch, 3, side, side)}, HALF


def whisper(layers=6):
    sizes = {"d_model": 768, "encoder_ffn_dim": 3072, "encoder_layers": layers, "decoder_layers": 1}
    model = from_hub("whisper", encoder_attention_heads=12, decoder_attention_heads=12, **sizes)
    return model.encoder, {"input_features": torch.randn(1, 80, 3000)}, HALF


def wav2vec2(layers=4):
    model = from_hub("wav2vec2", num_hidden_layers=layers)
    return model, {"input_values": torch.randn(1, 160000)}, HALF


def plain(module, *shape):
    return module(), {"x": torch.randn(shape)}, HALF


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def half(given, made):
            return nn.GroupNorm(32, given), nn.SiLU(), nn.Conv2d(given, made, 3, padding=1)

        def block(given, made):
            return nn.Sequential(*half(given, made), *half(made, made))

        self.stem, self.down = nn.Conv2d(4, 320, 3, padding=1), nn.Conv2d(320, 320, 3, 2, 1)
        self.top, self.low, self.up = block(320, 320), block(320, 640), block(960, 320)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.top(x)
        low = functional.interpolate(self.low(self.down(x)), scale_factor=2.0)
        return self.up(torch.cat([x, low], 1))


class QuartzNet(nn.Module):
    """Separable 1-D convolutions with long windows, over a spectrogram."""

    def __init__(self):
        super().__init__()

        def separable(given, made, size, stride=1):
            depthwise = nn.Conv1d(given, given, size, stride, size // 2, groups=given, bias=False)
            return depthwise, nn.Conv1d(given, made, 1), nn.BatchNorm1d(made)

        shapes = (256, 256, 33), (256, 256, 39), (256, 512, 51), (512, 512, 63), (512, 512, 75)
        self.stem = nn.Sequential(*separable(64, 256, 33, 2), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(*separable(given, made, size), nn.ReLU(), *separable(made, made, size))
            for given, made, size in shapes
        )
        self.skips = nn.ModuleList(nn.Conv1d(given, made, 1) for given, made, _ in shapes)
        self.head = nn.Sequential(nn.Conv1d(512, 1024, 1), nn.ReLU(), nn.Conv1d(1024, 29, 1))

    def forward(self, x):
        x = self.stem(x)
        for block, skip in zip(self.blocks, self.skips, strict=True):
            x = torch.relu(block(x) + skip(x))
        return self.head(x)


class Decoder(nn.Module):
    """A DCGAN's generator, which doubles its image by transposed convolutions."""

    def __init__(self):
        super().__init__()
        layers = [nn.ConvTranspose2d(128, 1024, 4)]
        for given, made in (1024, 512), (512, 256), (256, 128), (128, 64), (64, 3):
            layers += nn.BatchNorm2d(given), nn.ReLU(), nn.ConvTranspose2d(given, made, 4, 2, 1)
        self.layers = nn.Sequential(*layers, nn.Tanh())

    def forward(self, x):
        return self.layers(x)


def decoder_sizes(hidden, inner, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 8}


MODELS = {
    "bert_32x512": partial(text, "bert", 32, 512, HALF),
    "bert_f32_8x128": partial(text, "bert", 8, 128, SINGLE),
    "modernbert_8x512": partial(text, "modernbert", 8, 512, BRAIN, num_hidden_layers=6),
    "t5_4x256": partial(text, "t5", 4, 256, BRAIN),
    "llama_1x2048": partial(text, "llama", 1, 2048, BRAIN, **decoder_sizes(2048, 8192, 6, 32)),
    "qwen3_1x512": partial(
        text, "qwen3", 1, 512, BRAIN, head_dim=128, **decoder_sizes(1024, 3072, 8, 16)
    ),
    "whisper_encoder": whisper,
    "wav2vec2": wav2vec2,
    "vit_64": partial(image, "vit_base_patch16_224", 64),
    "resnet50_32": partial(image, "resnet50", 32),
    "convnext_16": partial(image, "convnext_tiny", 16),
    "efficientnet_32": partial(image, "efficientnet_b0", 32),
    "mobilenetv3_1": partial(image, "mobilenetv3_large_100", 1),
    "swin_8": partial(image, "swin_tiny_patch4_window7_224", 8),
    "unet_2": partial(plain, UNet, 2, 4, 64, 64),
}

_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
_DEBERTA |= {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}

UNSEEN_MODELS = {
    "gpt2_4x1024": partial(text, "gpt2", 4, 1024, HALF, n_layer=6),
    "deberta_8x256": partial(text, "deberta-v2", 8, 256, HALF, num_hidden_layers=4, **_DEBERTA),
    "clip_vision_32": partial(pixels, "clip_vision_model", 32),
    "segformer_4x512": partial(pixels, "segformer", 4, 512),
    "mixer_32": partial(image, "mixer_b16_224", 32, num_classes=0),  # its head starts as zeros
    "regnety_32": partial(image, "regnety_008", 32),
    "densenet121_16": partial(image, "densenet121", 16),
    "vgg16_16": partial(image, "vgg16", 16),
    "quartznet_16x1600": partial(plain, QuartzNet, 16, 64, 1600),
    "dcgan_64": partial(plain, Decoder, 64, 128, 1, 1),
}


def normal(*shape, dtype=BRAIN):
    return torch.randn(shape).to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def gemm(m, n, k, dtype=BRAIN):
    return functional.linear, normal(m, k, dtype=dtype), normal(n, k, dtype=dtype) * k**-0.5


def attention(batch, heads, length, width, causal, cache_heads=None, queries=None):
    q = normal(batch, heads, queries or length, width)
    k, v = normal(2, batch, cache_heads or heads, length, width)
    options = {"is_causal": causal, "enable_gqa": bool(cache_heads)}
    return partial(functional.scaled_dot_product_attention, **options), q, k.clone(), v.clone()


def biased_attention(batch, heads, length, width):
    operands = (normal(batch, heads, length, width) for _ in "qkv")
    return functional.scaled_dot_product_attention, *operands, normal(1, heads, length, length)


def convolve(function, given, weights, order=channels_last, **options):
    return partial(function, **options), order(normal(*given)), order(normal(*weights) * 0.05)


def convolution(batch, channels, side, size, groups=1, **options):
    shapes = (batch, channels, side, side), (channels, channels // groups, size, size)
    return convolve(functional.conv2d, *shapes, groups=groups, **{"padding": size // 2} | options)


def unary(function, *shape, dtype=BRAIN, order=torch.Tensor.contiguous, **options):
    return partial(function, **options), order(normal(*shape, dtype=dtype))


OPERATIONS = {
    "gemm_8192": partial(gemm, 8192, 8192, 8192),
    "gemm_16384x768x768": partial(gemm, 16384, 768, 768),
    "gemm_2048x5120x2880": partial(gemm, 2048, 5120, 2880),
    "gemm_1000x1001x1002": partial(gemm, 1000, 1001, 1002),
    "gemm_64x14336x4096": partial(gemm, 64, 14336, 4096),
    "gemm_8x14336x4096": partial(gemm, 8, 14336, 4096),
    "gemm_1x14336x4096": partial(gemm, 1, 14336, 4096),
    "gemm_f32_4096": partial(gemm, 4096, 4096, 4096, SINGLE),
    "attention_8k_128": partial(attention, 2, 32, 8192, 128, False),
    "attention_causal_4k_128": partial(attention, 2, 32, 4096, 128, True, 8),
    "attention_causal_4k_64": partial(attention, 2, 32, 4096, 64, True),
    "attention_causal_2k_256": partial(attention, 2, 16, 2048, 256, True),
    "attention_1k_72": partial(attention, 8, 16, 1024, 72, False),
    "attention_decode_32x4k": partial(attention, 32, 32, 4096, 128, False, 8, 1),
    "conv3_32x128x28": partial(convolution, 32, 128, 28, 3),
    "conv3_2x320x64": partial(convolution, 2, 320, 64, 3),
    "depthwise7_32x192x28": partial(convolution, 32, 192, 28, 7, 192),
    "softmax_4096x32000": partial(unary, torch.softmax, 4096, 32000, dim=-1),
    "layer_norm_16384x4096": partial(
        unary, functional.layer_norm, 16384, 4096, normalized_shape=(4096,)
    ),
    "transpose_8192": partial(unary, lambda x: x.t().contiguous(), 8192, 8192),
    "cumsum_4096x8192": partial(unary, torch.cumsum, 4096, 8192, dtype=SINGLE, dim=-1),
    "top50_32x150000": partial(unary, lambda x: x.topk(50)[0], 32, 150000, dtype=SINGLE),
}

UNSEEN_OPERATIONS = {
    "conv3_strided_32x256x56": partial(convolution, 32, 256, 56, 3, stride=2),
    "conv3_dilated_8x256x65": partial(convolution, 8, 256, 65, 3, dilation=6, padding=6),
    "conv3_grouped_32x512x28": partial(convolution, 32, 512, 28, 3, 32),
    "conv5_nchw_16x96x40": partial(convolution, 16, 96, 40, 5, order=torch.Tensor.contiguous),
    "conv3d_4x64x16x56": partial(
        convolve, functional.conv3d, (4, 64, 16, 56, 56), (128, 64, 3, 3, 3), padding=1
    ),
    "transposed_16x256x32": partial(
        convolve, functional.conv_transpose2d, (16, 256, 32, 32), (256, 128, 4, 4), stride=2
    ),
    "average_pool_32x288x35": partial(
        unary, lambda x: functional.avg_pool2d(x, 3, 1, 1), 32, 288, 35, 35, order=channels_last
    ),
    "bmm_96x384x384x80": lambda: (torch.bmm, normal(96, 384, 80), normal(96, 80, 384)),
    "group_norm_8x512x96": partial(unary, functional.group_norm, 8, 512, 96, 96, num_groups=32),
    "attention_biased_1k_64": partial(biased_attention, 8, 16, 1024, 64),
}


def _small_model():
    return nn.Conv2d(4, 8, 3), {"input": torch.randn(1, 4, 8, 8)}, SINGLE


REHEARSED_MODELS, REHEARSED_OPERATIONS = {"small": _small_model}, {"gemm_8": partial(gemm, 8, 8, 8)}
