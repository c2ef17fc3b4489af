"""A Llama or Granite MoE checkpoint in llama.cpp's format, so that it runs the same weights."""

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
    architecture = gguf.MODEL_ARCH.LLAMA
    if config.model_type == "granitemoe":
        architecture = gguf.MODEL_ARCH.GRANITE_MOE
    writer = gguf.GGUFWriter(path, config.model_type)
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
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        _add_granite(writer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in _tensors(folder, config):
        kind = "F32" if tensor.ndim == 1 or "router" in name else KINDS[weights]
        kind = gguf.GGMLQuantizationType["Q8_0" if kind == "Q4_0" and "embed" in name else kind]
        own_name = names.get_name(name, try_suffixes=[".weight"]) or name
        writer.add_tensor(own_name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(folder, config):
    head_dim = config.hidden_size // config.num_attention_heads
    for file in Path(folder).glob("*.safetensors"):
        for name, stored in load_file(file).items():
            tensor = stored.astype(np.float32)
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels
                halves = tensor.reshape(-1, 2, head_dim // 2, config.hidden_size)
                yield name, halves.swapaxes(1, 2).reshape(tensor.shape)
            elif "input_linear" in name:
                for role, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                    yield f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", half.copy()
            else:
                yield name, tensor


def _add_granite(writer, config):
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_logit_scale(config.logits_scaling)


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
