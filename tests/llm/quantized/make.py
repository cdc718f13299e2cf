"""Makes the checkpoints in this folder, each with its format's own library.

    pip install compressed-tensors==0.21.0 autoawq==0.2.9 gptqmodel==7.7.0 nvidia-modelopt==0.49.0
    python tests/llm/quantized/make.py [NAME ...]

Those need an environment of their own. Beside each checkpoint, expected.npz has what follows from
the library's own dequantised weights: each matrix times a probe, and transformers' logits.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPT = [3, 17, 8, 30, 21, 5, 12]
_SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


def random_model(family):
    torch.manual_seed(0)
    options = _SIZES | (_EXPERTS if "moe" in family else {})
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        # Rows and columns differ in size, so that no scale can stand in for another.
        sizes = (0.5 + torch.rand(weight.shape[-1])) * (0.5 + torch.rand(*weight.shape[:-1], 1))
        weight.copy_(0.1 * sizes * torch.randn_like(weight) + ("norm" in name))
    return model.half()


def by_module(pack, options, family="llama", left=("lm_head",)):
    """`pack` takes a module's name and weights to its tensors, and the weights that those mean."""
    with tempfile.TemporaryDirectory() as folder:
        random_model(family).save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text())
        floats = load_file(Path(folder, "model.safetensors"))
    tensors, meant = dict(floats), {}
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        if module.endswith(("_proj", "lm_head")) and not module.endswith(left):
            packed, meant[name] = pack(module, weight)
            del tensors[name]
            tensors |= {f"{module}.{key}": each for key, each in packed.items()}
    return {"config.json": config | {"quantization_config": options}}, tensors, floats, meant


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _ranges(weight, group):
    groups = weight.float().reshape(len(weight), -1, group)
    return groups.amin(-1), groups.amax(-1)


def awq(family, left=()):
    # Its own __init__ imports models that transformers no longer has.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(_, weight):
        low, high = _ranges(weight, 32)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        least, most = ((n - zeros).mul(scales).repeat_interleave(32, 1) for n in (0, 15))
        linear = _linear(weight.float().clamp(least, most))
        made = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T)
        meant = dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, 32).T
        return made.state_dict(), meant

    options = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    options |= {"version": "gemm", "modules_to_not_convert": [*left] or None}
    return by_module(pack, options, family, ("lm_head", *left))


def gptq(family="llama", left=("lm_head",), **options):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import GPTQConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = GPTQConfig(**options)

    def pack(module, weight):
        own = {
            key: config.dynamic_get(module, key, getattr(config, key))
            for key in ("bits", "group_size", "sym", "desc_act")
        }
        rows, columns = weight.shape
        group = columns if own["group_size"] == -1 else own["group_size"]
        # Matrices that read one vector have one order, as they have one Hessian.
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        order = order if own["desc_act"] else torch.arange(columns)
        weight = weight.float()
        if not own["sym"]:
            weight[::5] = weight[::5].abs()  # whose zero points are 0
        quantizer = Quantizer(GPTQConfig(**own))
        quantizer.configure(perchannel=True)
        quantizer.find_params(weight[:, order].reshape(-1, group), weight=True)
        made = TorchLinear(**own, in_features=columns, out_features=rows)
        scales, zeros = (each.reshape(rows, -1) for each in (quantizer.scale, quantizer.zero))
        made.pack_original(_linear(weight), scales, zeros, (order.argsort() // group).int())
        made.post_init()
        meant = made.dequantize_weight().T
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(made, config)
        return {key: getattr(made, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, meant

    return by_module(pack, config.to_dict() | {"meta": None}, family, left)


def compressed(*groups, family="llama", left=("lm_head",)):
    """Each group has the endings of its modules' names, a format, and its weights' arguments."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = [
        q.QuantizationScheme(targets=[f"re:.*{x}$" for x in ends], format=form, weights=weights)
        for ends, form, weights in groups
    ]

    def pack(module, weight):
        scheme = next(x for x, g in zip(schemes, groups, strict=True) if module.endswith(g[0]))
        weights, (rows, columns), state = scheme.weights, weight.shape, {"weight": weight}
        down, across = weights.block_structure or (1, weights.group_size or columns)
        down = rows if weights.strategy == "tensor" else down
        padded = torch.nn.functional.pad(weight, (0, -columns % across, 0, -rows % down))
        blocks = padded.reshape(len(padded) // down, down, -1, across)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if weights.strategy == "tensor":
            low, high = low[0], high[0]
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(low, high, weights, state.get("weight_global_scale"))
        state["weight_scale"], state["weight_zero_point"] = found
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        packed = compressor.compress(state, scheme)
        return packed, compressor.decompress(packed, scheme)["weight"]

    forms = {form for _, form, _ in groups}
    options = q.QuantizationConfig(
        config_groups={f"group_{n}": each for n, each in enumerate(schemes)},
        format=forms.pop() if len(forms) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[*left],
    )
    return by_module(pack, options.model_dump(mode="json"), family, left)


def finegrained_fp8(family):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    options = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    quantizer = SimpleNamespace(quantization_config=options)

    def pack(_, weight):
        codes, scales = Fp8Quantize(quantizer).convert({"a.weight": weight}).values()
        meant = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, meant

    return by_module(pack, options.to_dict(), family)


def modelopt(recipe, *, in_config):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = random_model("llama")
    floats = {name: each.clone() for name, each in model.state_dict().items()}
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, recipe), lambda each: each(torch.tensor([PROMPT])))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        names = "config.json", "hf_quant_config.json"
        files = {name: json.loads(Path(folder, name).read_text()) for name in names}
        tensors = load_file(Path(folder, "model.safetensors"))
    if in_config:
        del files["hf_quant_config.json"]
    else:  # as older versions have it
        del files["config.json"]["quantization_config"]
    meant = {}
    for name in (each for each in floats if f"{each}_scale" in tensors):
        given = floats[name].shape, torch.float32, tensors[name]
        scales = {"scale": tensors[f"{name}_scale"]}
        if f"{name}_scale_2" in tensors:
            scales |= {"double_scale": tensors[f"{name}_scale_2"], "block_sizes": {-1: 16}}
        meant[name] = (NVFP4QTensor if len(scales) > 1 else FP8QTensor)(*given).dequantize(**scales)
    return files, tensors, floats, meant


_PACKED, _FLOAT, _ALL = "pack-quantized", "float-quantized", ("_proj", "lm_head")
_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
_MX = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
_SKEWED = {"symmetric": False}
CHECKPOINTS = {
    "awq": partial(awq, "qwen2", left=("k_proj",)),
    "awq_experts": partial(awq, "qwen3_moe"),
    "gptq_act_order": partial(
        gptq, "phi3", (), group_size=32, desc_act=True, sym=False, lm_head=True
    ),
    "gptq_experts": partial(gptq, "qwen3_moe", group_size=32, desc_act=True),
    "gptq_v2_dynamic": partial(
        gptq,
        left=("lm_head", "v_proj"),
        format="gptq_v2",
        group_size=-1,
        sym=False,
        dynamic={r"-:.*v_proj": {}, r".*up_proj": {"bits": 8}, r".*down_proj": {"group_size": 128}},
    ),
    "compressed_ints": partial(
        compressed,
        (("q_proj",), _PACKED, {"num_bits": 8, "strategy": "channel"} | _SKEWED),
        (("k_proj",), "int-quantized", {"num_bits": 8, "strategy": "tensor"} | _SKEWED),
        (("v_proj", "lm_head"), "int-quantized", {"num_bits": 8, "strategy": "channel"}),
        (("o_proj",), _PACKED, {"num_bits": 8, "group_size": 32}),
        (("down_proj",), _PACKED, {"num_bits": 4, "group_size": 128}),
        (_ALL, _PACKED, {"num_bits": 4, "group_size": 32} | _SKEWED),
        left=(),
    ),
    "compressed_floats": partial(
        compressed,
        (("q_proj",), _FLOAT, _FP8 | {"strategy": "tensor"}),
        (("k_proj",), _FLOAT, _FP8 | {"strategy": "channel"}),
        (("v_proj",), "mxfp8-quantized", _FP8 | _MX),
        (("down_proj",), _FLOAT, _FP8 | {"strategy": "block", "block_structure": [32, 128]}),
        (("o_proj",), "mxfp4-pack-quantized", _FP4 | _MX),
        (_ALL, "nvfp4-pack-quantized", _NVFP4),
    ),
    "compressed_nvfp4_experts": partial(
        compressed, (_ALL, "nvfp4-pack-quantized", _NVFP4), family="qwen3_moe"
    ),
    "fp8_blocks": partial(finegrained_fp8, "phi3"),
    "modelopt_fp8": partial(modelopt, "FP8_DEFAULT_CFG", in_config=True),
    "modelopt_nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG", in_config=False),
}


def write(folder, files, tensors, floats, meant):
    config = {k: v for k, v in files["config.json"].items() if k != "quantization_config"}
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        widened = {name: each.float().contiguous() for name, each in (floats | meant).items()}
        save_file(widened, Path(plain, "model.safetensors"))
        model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
        logits = model(torch.tensor([PROMPT])).logits[0].detach().numpy()
    probe = np.random.default_rng(0).standard_normal(256, np.float32)
    expected = {"prompt": np.array(PROMPT), "logits": logits, "probe": probe}
    for name in meant:
        weight = widened[name].detach().numpy()
        expected[f"{name}:{weight.shape[1]}"] = weight @ probe[: weight.shape[1]]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents) + "\n")
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        write(Path(__file__).parent / name, *CHECKPOINTS[name]())
