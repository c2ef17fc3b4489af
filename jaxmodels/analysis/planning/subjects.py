"""What a plan is about: a checkpoint's config, or one of those that are built in."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodels.checkpoints.folder import parse_json
from jaxmodels.checkpoints.source import open_checkpoint, read_config, stated_dtype
from jaxmodels.errors import JaxModelsError
from jaxmodels.models.base import Model
from jaxmodels.models.bert.config import BertConfig
from jaxmodels.models.config import Config
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.llama.config import LlamaConfig
from jaxmodels.models.magma.config import MagmaConfig
from jaxmodels.models.registry import model_class


class Subject(NamedTuple):
    name: str
    model_class: type[Model]
    config: Config
    dtype: str | None  # the checkpoint's own, if its config says


def _llama(
    width: int, inner: int, layers: int, kv_heads: int, vocab: int, context: int
) -> LlamaConfig:
    """The sizes alone, which are all that a plan reads."""
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=context,
    )


_BERT_LARGE = BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)
BUILT_IN: dict[str, tuple[Config, str]] = {
    "llama-2-7b": (_llama(4096, 11008, 32, 32, 32000, 4096), "float16"),
    "llama-2-13b": (_llama(5120, 13824, 40, 40, 32000, 4096), "float16"),
    "llama-2-70b": (_llama(8192, 28672, 80, 8, 32000, 4096), "float16"),
    "llama-3-8b": (_llama(4096, 14336, 32, 8, 128256, 8192), "bfloat16"),
    "llama-3-70b": (_llama(8192, 28672, 80, 8, 128256, 8192), "bfloat16"),
    "llama-3.1-405b": (_llama(16384, 53248, 126, 8, 128256, 131072), "bfloat16"),
    "gpt-j-6b": (GPTJConfig(), "float32"),
    "magma": (MagmaConfig(lm_head_size=50400, adapter_config={"mlp": {}}), "float16"),
    "bert-base": (BertConfig(), "float32"),
    "bert-large": (_BERT_LARGE, "float32"),
}
_ENDINGS = ("-hf", "-chat", "-instruct")  # of Meta's names, for checkpoints of the same sizes


def subject_of(source: Any, revision: str | None) -> Subject:
    if (known := _without_the_hub(source)) is not None:
        if revision is not None:
            raise JaxModelsError(
                f"Only hub models have a revision, and {known.name} isn't read there."
            )
        return known
    try:
        found = open_checkpoint(source, revision)
    except JaxModelsError as error:
        if not isinstance(source, str) or Path(source).exists():
            raise
        raise JaxModelsError(f"{error}\nThese are built in: {', '.join(BUILT_IN)}.") from None
    dtype = found.dtype or str(getattr(source, "dtype", "")).removeprefix("torch.") or None
    return Subject(found.name, found.model_class, found.config, dtype)


def _without_the_hub(source: Any) -> Subject | None:
    if isinstance(source, Model):
        return Subject(type(source).__name__, type(source), source.config, source.dtype.name)
    if isinstance(source, Config):
        return _of_config(type(source).__name__, source, None)
    if not isinstance(source, str | os.PathLike):
        return None
    if (path := Path(os.path.expanduser(source))).is_file() and path.suffix == ".json":
        entries = parse_json(str(path), path.read_bytes())
        return Subject(str(source), *read_config(entries), stated_dtype(entries))
    name = str(source).lower().removeprefix("meta-llama/").removeprefix("meta-")
    for ending in _ENDINGS:
        name = name.removesuffix(ending)
    return _of_config(name, *BUILT_IN[name]) if name in BUILT_IN and not path.exists() else None


def _of_config(name: str, config: Config, dtype: str | None) -> Subject:
    return Subject(name, model_class({"model_type": config.model_type}), config, dtype)
