"""Failures, in the forms that OpenAI's and Anthropic's clients read.

Raise an `ApiError` anywhere in a request's handling, and it becomes the response. Wrap calls into
the library in `blaming(field)`, which turns their refusals into one.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jaxmodels.engine.failures import NotFinite
from jaxmodels.engine.grammar.replies import must_call_a_tool
from jaxmodels.engine.matcher import SchemaError
from jaxmodels.engine.options import Options, TooLong
from jaxmodels.errors import JaxModelsError, JsonObject

_log = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
}


class ApiError(Exception):
    """`param` is the request's field that is to blame."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message if param is None else f"{param}: {message}"
        self._reason = message
        self.param = param
        self.status = status
        self.code = code

    @property
    def body(self) -> JsonObject:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    @property
    def anthropic_body(self) -> JsonObject:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """For an API that has other names for the fields."""
        param = self.param and names.get(self.param, self.param)
        return ApiError(self._reason, param, self.status, self.code)


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Report the library's refusals in this block as a fault in that field."""
    try:
        yield
    except JaxModelsError as error:
        raise _refusal(error, param) from None


def generation_failure(error: Exception, options: Options) -> ApiError:
    """The response to a request that the engine ended with `error`."""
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
    """The field of the body that a request's grammar comes from."""
    is_from_tools = must_call_a_tool(options) or options.json_schema is None
    return "tools" if is_from_tools else "response_format"


def _refusal(error: JaxModelsError, param: str | None) -> ApiError:
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return ApiError(error.plain_message, param, code=code)
