"""Progress bars, on standard error."""

from huggingface_hub.utils import tqdm


def progress_bar(description: str, total: int | None, enabled: bool, unit: str = "B") -> tqdm:
    """The hub's own bar: it matches the download's, and obeys HF_HUB_DISABLE_PROGRESS_BARS."""
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=unit == "B", disable=not enabled
    )
