import itertools

import generate_checkpoints as checkpoints
import numpy as np

LLAMA_1B = checkpoints.LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "rope_scaling": None,
}


def _write_gguf(config, path):
    """The checkpoint's tensors, and a byte-level BPE tokenizer of its size."""
    import gguf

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
