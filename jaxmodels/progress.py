"""Progress bars, on standard error."""

import sys

from huggingface_hub.utils import tqdm


def progress_bar(
    description: str, total: int | None, enabled: bool, unit: str = "B", done: int = 0
) -> tqdm:
    """The hub's own bar: it matches the download's, and obeys HF_HUB_DISABLE_PROGRESS_BARS."""
    units = {"unit": unit, "unit_scale": unit == "B"}
    return tqdm(desc=description, total=total, initial=done, disable=not enabled, **units)


def say_beside_bars(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
