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
        if self.api_key is not None and not _bears_key(request, self.api_key):
            message = "Send this server's API key, as `Authorization: Bearer KEY` or `x-api-key`."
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


def _bears_key(request: Request, api_key: str) -> bool:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    keys = [key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return any(secrets.compare_digest(key.encode("latin-1"), api_key.encode()) for key in keys)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def cache_salt(request: Request, client_salt: str | None) -> bytes:
    """Requests share cached prefixes only if this is equal for them.

    It is for one address and API key. A salt that the client sent takes the place of the address.
    A reply says how many of its prompt's tokens were cached. If strangers shared a cache, one
    could read another's prompt from that, by guessing a token at a time.
    """
    address = request.client.host if request.client and client_salt is None else None
    keys = [request.headers.get(name) for name in ("authorization", "x-api-key")]
    identity = [*keys, address, client_salt]
    return hashlib.sha256(json.dumps(identity).encode()).digest()
