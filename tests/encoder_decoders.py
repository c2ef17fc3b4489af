"""Small seeded encoder-decoders in transformers, and what it computes with them."""

from functools import cache

import numpy as np
import torch
import transformers

from tests.references import randomized

VOCAB = 101
_T5 = {
    "vocab_size": VOCAB,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 44,
    "num_heads": 3,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
    "dropout_rate": 0.0,
}
_HALVES = {
    "vocab_size": VOCAB,
    "d_model": 24,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 36,
    "decoder_ffn_dim": 44,
    "dropout": 0.0,
}
CONFIGS = {
    "t5": _T5,
    "flan": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": _T5,
    "bart": _HALVES | {"max_position_embeddings": 96, "scale_embedding": True},
    "whisper": _HALVES
    | {"num_mel_bins": 10, "max_source_positions": 21, "max_target_positions": 64}
    | {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    | {"begin_suppress_tokens": None},
}
_CLASSES = {"t5": "T5", "flan": "T5", "mt5": "MT5", "bart": "Bart", "whisper": "Whisper"}


def build(family, head="ForConditionalGeneration", **options):
    cls = getattr(transformers, _CLASSES[family] + head)
    model = cls(cls.config_class(**CONFIGS[family] | options, attn_implementation="eager"))
    if family in ("flan", "mt5") and hasattr(model, "lm_head"):  # their files have one of its own
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return randomized(model)


tiny = cache(build)


def sources(family, rows, length, seed=0):
    rng = np.random.default_rng(seed)
    if family == "whisper":
        return rng.normal(size=(rows, 10, 42)).astype(np.float32)
    return rng.integers(4, VOCAB, (rows, length))


def batch(family, rows=3):
    """With padding in the sources that can have it."""
    target = np.random.default_rng(1).integers(4, VOCAB, (rows, 27))
    if family == "whisper":
        return {"input_features": sources(family, rows, 0), "decoder_input_ids": target}
    mask = np.arange(30) < np.array([30, 7, 19, 30])[:rows, None]
    inputs = {"input_ids": sources(family, rows, 30), "attention_mask": mask.astype(int)}
    return inputs | {"decoder_input_ids": target}


def generated(reference, source, **options):
    """The new tokens of each answer, and any scores of beams, by the loop that all models share."""
    source = torch.tensor(np.array([source]))
    output = transformers.GenerationMixin.generate(
        reference, source, return_dict_in_generate=True, output_scores=True, **options
    )
    start = 1 if reference.config.is_encoder_decoder else source.shape[1]
    start = options["decoder_input_ids"].shape[1] if "decoder_input_ids" in options else start
    answers = output.sequences[:, start:].tolist()
    if "beam_indices" not in output:
        return answers, None
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    answers = [answer[:length] for answer, length in zip(answers, lengths, strict=True)]
    return answers, output.sequences_scores.numpy()
