"""Tokenizing with the engine that is inside a transformers tokenizer."""

from typing import Any

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError


def plain_backend(tokenizer: Any) -> Tokenizer:
    """A copy of its engine, without the padding and cutting that some tokenizer files switch on."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return backend
