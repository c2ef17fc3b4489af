"""Requests to the Hugging Face Hub, what its cache knows, and why a request failed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from jaxmodels.errors import JaxModelsError
from jaxmodels.progress import bar_class

RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0)
_LONGEST_WAIT_SECONDS = 60  # whatever the hub asks for
_BUSY_STATUSES = (429, 500, 502, 503, 504)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Listing(NamedTuple):
    files: frozenset[str]
    commit: str | None


def list_files(name: str, revision: str | None, *, has_cached_copy: bool) -> Listing:
    """It asks again while the hub is busy. The hub's client does that only for downloads."""

    def ask() -> Listing:
        timeout = 10 if has_cached_copy else 60
        info = hub.HfApi().model_info(name, revision=revision, timeout=timeout)
        return Listing(frozenset(file.rfilename for file in info.siblings or ()), info.sha)

    with _explaining_errors(name, revision):
        for seconds in RETRY_SECONDS:
            try:
                return ask()
            except hub_errors.HfHubHTTPError as error:
                if _busy_status(error) is None:
                    raise
                retry_after = error.response.headers.get("Retry-After", "")
                wait = int(retry_after) if retry_after.isdecimal() else seconds
                time.sleep(min(wait, _LONGEST_WAIT_SECONDS))
        return ask()


def download(name: str, file: str, revision: str | None) -> Path:
    with _explaining_errors(name, revision):
        return Path(hub.hf_hub_download(name, file, revision=revision, tqdm_class=bar_class()))


def cached_file(name: str, file: str, revision: str | None) -> Path | None:
    with _explaining_errors(name, revision):
        path = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def is_known_to_lack(name: str, file: str, commit: str | None) -> bool:
    """Whether the cache has recorded that the repository has no such file."""
    record = hub.try_to_load_from_cache(name, file, revision=commit)
    if record is not None:
        return not isinstance(record, str)
    # Newer clients keep the list of files when they download a whole repository.
    if hasattr(hub, "get_cached_repo_tree"):
        with suppress(hub_errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(name, revision=commit)
            return all(entry.path != file for entry in tree)
    return False


def _busy_status(error: BaseException | None) -> int | None:
    """A failed download has the hub's answer among its causes."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in _BUSY_STATUSES:
            return status
        error = error.__cause__
    return None


@contextmanager
def _explaining_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise JaxModelsError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise JaxModelsError(f"{name} has no revision {revision!r}.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise JaxModelsError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. "
            f"Check the spelling. If the model is private, {_LOG_IN}."
        ) from None
    except Exception as error:  # the HTTP client's own errors have no common base that we can name
        raise JaxModelsError(_why_it_failed(name, error)) from error


def _why_it_failed(name: str, error: Exception) -> str:
    status = _busy_status(error)
    if status == 429:
        return (
            f"The Hugging Face Hub kept answering 429 for {name}: it limits how often you may ask. "
            f"Try again later, or {_LOG_IN} for a higher limit."
        )
    if status is not None:
        return (
            f"The Hugging Face Hub kept answering {status} for {name}: it is down. Try again later."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{name!r} isn't a folder, and fetching it from the Hugging Face Hub failed: {reason}\n"
        "Check the name, the network and the free disk space, or pass a local folder."
    )
