"""Failures, in the form that OpenAI's clients read, and in words for an HTTP client."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxmodels.engine.failures import NotFinite
from jaxmodels.engine.matcher import SchemaError
from jaxmodels.engine.options import Options, TooLong
from jaxmodels.errors import JaxModelsError

_log = logging.getLogger(__name__)

# The library's names for what a body calls otherwise, and its advice that only Python can follow.
_API_WORDS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "json_schema decides": "A schema decides",
    "the cache's capacity (cache_tokens)": "this server's limit",
    ", or give the tokenizer a response_template": "",
    "pass the rendered prompt as a text": "send the rendered prompt to /v1/completions",
    ", or set tokenizer.chat_template to a template that writes it": "",
    "Remove it, or use a template that reads it": "Remove it",
}
_LIBRARY_WORDS = re.compile("|".join(map(re.escape, _API_WORDS)))


class ApiError(Exception):
    """`param` is the request's field that is to blame."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message if param is None else f"{param}: {message}"
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Report the library's refusals as a fault in this field."""
    try:
        yield
    except JaxModelsError as error:
        raise _refusal(error, param) from None


def generation_failure(error: Exception, options: Options) -> ApiError:
    """For a request that the engine ended with `error`."""
    if isinstance(error, SchemaError):
        return _refusal(error, schema_field(options))
    if isinstance(error, JaxModelsError) and not isinstance(error, NotFinite):
        return _refusal(error, None)
    return server_fault(error)


def server_fault(error: BaseException) -> ApiError:
    """Only the operator sees the cause, which may name a file or quote another's request."""
    _log.error("A request failed.", exc_info=error)
    if isinstance(error, NotFinite):
        return ApiError("The model's activations aren't finite for this request.", status=500)
    return ApiError("The server failed. Its output says why.", status=500)


def schema_field(options: Options) -> str:
    """The one that a request's grammar comes from."""
    return "response_format" if options.tool_choice in ("auto", "none") else "tools"


def _refusal(error: JaxModelsError, param: str | None) -> ApiError:
    message = _LIBRARY_WORDS.sub(lambda word: _API_WORDS[word[0]], str(error))
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return ApiError(message, param, code=code)
