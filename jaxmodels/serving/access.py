"""Who may use the API, and whose prompts may share a cache."""

import hashlib
import ipaddress
import json
import secrets
from dataclasses import dataclass

from fastapi import Request

from jaxmodels.serving.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None
    is_local: bool  # whether only this machine reaches the server

    def check(self, request: Request) -> None:
        if self.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "Send this server's API key, as `Authorization: Bearer KEY`."
                raise ApiError(message, status=401, code="invalid_api_key")
        if "origin" in request.headers and request.method == "POST":
            self._check_web_page(request)

    def _check_web_page(self, request: Request) -> None:
        # Any page can have a browser post a form to this machine, but not JSON.
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise ApiError("The Content-Type must be application/json.", status=415)
        # Unless the page points its own name at this machine, which is called DNS rebinding.
        if self.is_local and self.api_key is None and not is_loopback(request.url.hostname or ""):
            raise ApiError(
                "This server has no API key, so a web page must address it as localhost.",
                status=403,
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def cache_salt(request: Request, chosen: str | None) -> bytes:
    """The same for one client's requests, or for those that have `chosen` the same.

    A reply says how many of its prompt's tokens were cached. If strangers shared a cache, one
    could read another's prompt from that, by guessing a token at a time.
    """
    address = request.client.host if request.client and chosen is None else None
    identity = [request.headers.get("authorization"), address, chosen]
    return hashlib.sha256(json.dumps(identity).encode()).digest()
