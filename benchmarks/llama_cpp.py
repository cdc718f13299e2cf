"""Decodes a 1B model in 4 bits on the CPU, with `fusewright generate` and with llama.cpp.

Each turn is a whole process, which gives its time for a token and its peak resident memory.
llama-bench, which has no prompt and does not sample, takes turns too. The model has Llama-3.2-1B's
shape and random weights, and takes 7 GB of disk.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checkout  # noqa: F401
import generate_checkpoints as checkpoints
import gguf
import numpy as np
from report import Figure, Report

import fusewright
from fusewright.target.cpu.chips import usable_cores

LLAMA_1B = checkpoints.LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "rope_scaling": None,
}
_KINDS = "Q4_0", "Q4_K_M"


def _write_gguf(config, path):
    """The checkpoint's tensors, and a byte-level BPE tokenizer of its size."""
    layers, writer = config["num_hidden_layers"], gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-6)
    letters = [*gguf.vocab.bytes_to_unicode().values()]
    stems = [*letters, *map("".join, itertools.product(letters, letters))]
    merges = [*itertools.islice(itertools.product(stems, letters), config["vocab_size"] - 257)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*letters, *map("".join, merges), "<|end|>"])
    writer.add_token_types([1] * (config["vocab_size"] - 1) + [3])
    writer.add_token_merges([*map(" ".join, merges)])
    writer.add_bos_token_id(config["vocab_size"] - 1)
    writer.add_eos_token_id(config["vocab_size"] - 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in checkpoints.shards(config):
        for name, tensor in shard.items():
            values = np.concatenate([*tensor.pieces(name)]).reshape(tensor.shape)
            own = names.get_name(name, try_suffixes=[".weight"])
            if values.ndim == 1:
                writer.add_tensor(own, values.astype(np.float32))
            else:
                writer.add_tensor(own, values.view(np.uint8), None, gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_model(folder, is_small):
    config = LLAMA_1B
    if is_small:
        config = checkpoints.small(config) | {"hidden_size": 256, "intermediate_size": 256}
    checkpoints.write(config, folder / "checkpoint")
    if not (path := folder / "random.gguf").exists():
        _write_gguf(config, partial := path.with_suffix(".part"))
        partial.rename(path)
    return folder / "checkpoint", path


def _quantised(binaries, source, kind, folder):
    if not (path := folder / f"{source.stem}-{kind}.gguf").exists():
        partial = path.with_suffix(".part")
        _run([binaries / "llama-quantize", source, partial, kind])
        partial.rename(path)
    return path


def _run(command):
    """What it writes to the standard error stream, and its peak resident bytes."""
    environment = os.environ | {"PYTHONPATH": str(Path(fusewright.__file__).parents[1])}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **streams) as process:
        text = process.stderr.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[0]} failed: {text[-1000:]}")
    return text, usage.ru_maxrss * 1024


def _turn(command):
    """Both programs end with the rate of their tokens."""
    text, peak = _run(command)
    rate = re.findall(r"([\d,.]+) tokens(?:/s| per second)", text)[-1]
    return 1 / float(rate.replace(",", "")), peak


def _bench(arguments, path):
    command = [arguments.binaries / "llama-bench", "-m", path, "-p", "0", "-r", "1", "-o", "json"]
    command += ["-n", str(arguments.tokens), "-t", str(usable_cores())]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]


def _compare(report, arguments, path, checkpoint):
    tokens, context, prompt = str(arguments.tokens), str(arguments.context), arguments.prompt
    peer = [arguments.binaries / "llama-completion", "-m", path, "-p", prompt, "-n", tokens]
    peer += ["-c", context, "-t", str(usable_cores()), "--temp", "0", "--ignore-eos", "-no-cnv"]
    ours = [sys.executable, "-m", "fusewright", "generate", "-p", prompt, "--max-tokens", tokens]
    ours += ["--context", context, "--target", "cpu", "--raw", "--ignore-eos"]
    commands = {"llama-completion": peer, "fusewright, the same file": [*ours, path]}
    if checkpoint:
        commands["fusewright, --weights int4"] = [*ours, checkpoint, "--weights", "int4"]
    # They take turns, so that a busy machine slows all alike. The first fills the caches.
    first, *turns = (
        {name: _turn(command) for name, command in commands.items()}
        | {"llama-bench": _bench(arguments, path)}
        for _ in range(1 + arguments.turns)
    )
    report.peer(Figure("llama-bench", statistics.median(each["llama-bench"] for each in turns)))
    for name in commands:
        seconds, peak = map(statistics.median, zip(*(each[name] for each in turns), strict=True))
        memory = f"{peak / 1e6:,.0f} MB, and {first[name][1] / 1e6:,.0f} MB at first"
        figure = Figure(name, seconds, f"{1 / seconds:.1f} tokens/s; {memory}")
        (report.peer if name == "llama-completion" else report.ours)(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="has llama-quantize, -completion and -bench")
    parser.add_argument(
        "--model", nargs=2, metavar=("CHECKPOINT", "GGUF"), help="another model, in 16 bits"
    )
    parser.add_argument("--folder", type=Path, help="keeps the files there for later runs")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="run small sizes")
    arguments, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory(prefix="fusewright-") as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1) as other:  # a child's peak starts from its parent's
            checkpoint, source = (
                arguments.model or other.submit(_random_model, folder, arguments.rehearse).result()
            )
        for kind in _KINDS:
            report.begin(f"{kind}, for each of {arguments.tokens} greedy tokens")
            with report.attempt(kind):
                path = _quantised(arguments.binaries, Path(source), kind, folder)
                _compare(report, arguments, path, checkpoint if kind == "Q4_0" else None)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
