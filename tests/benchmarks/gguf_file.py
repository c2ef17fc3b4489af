"""A Llama checkpoint in llama.cpp's format, so that it runs the same weights as the others."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # lets NumPy read bfloat16
import numpy as np
import transformers
from safetensors.numpy import load_file

KINDS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def write_gguf(folder, path, weights):
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    _add_tokenizer(writer, json.loads(Path(folder, "tokenizer.json").read_text()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, stored in load_file(Path(folder, "model.safetensors")).items():
        tensor = stored.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind = "F32" if tensor.ndim == 1 else KINDS[weights]
        kind = gguf.GGMLQuantizationType["Q8_0" if kind == "Q4_0" and "embed" in name else kind]
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, file):
    """Its server spells each token that it streams."""
    vocab = file["model"]["vocab"] | {each["content"]: each["id"] for each in file["added_tokens"]}
    if not (merges := file["model"].get("merges")):
        writer.add_tokenizer_model("none")
        return
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
