"""Failures, in the form that OpenAI's clients read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxmodels.errors import JaxModelsError
from jaxmodels.inference.options import TooLong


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
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        message = str(error).replace("max_new_tokens", "max_tokens")
        raise ApiError(message, param, code=code) from None


def schema_field(tool_choice: str) -> str:
    """The one that a request's grammar comes from."""
    return "response_format" if tool_choice in ("auto", "none") else "tools"
