"""A progress bar in bytes, on standard error."""

from huggingface_hub.utils import tqdm


def byte_bar(description: str, total: int, enabled: bool) -> tqdm:
    """The hub's own bar: it matches the download's, and obeys HF_HUB_DISABLE_PROGRESS_BARS."""
    return tqdm(desc=description, total=total, unit="B", unit_scale=True, disable=not enabled)
