"""Moving a CPU's long-lived arrays into huge pages, from which it reads up to a quarter faster."""

import ctypes
import sys
import threading
from collections import Counter
from collections.abc import Iterable

import jax

_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25  # Linux has it from 6.1 on, and Python's `mmap` has no name for it


def move_to_huge_pages(arrays: Iterable[jax.Array]) -> None:
    """A thread does it, and they can be used meanwhile. Where Linux won't, nothing happens."""
    if sys.platform != "linux":
        return
    # Most weights are smaller than a huge page, but they lie side by side.
    filled = Counter[int]()
    for array in arrays:
        for shard in array.addressable_shards:
            start = shard.data.unsafe_buffer_pointer()
            stop = start + shard.data.nbytes
            for page in range(start - start % _HUGE_PAGE, stop, _HUGE_PAGE):
                filled[page] += min(stop, page + _HUGE_PAGE) - max(start, page)

    # The rest of a page becomes resident too.
    pages = [page for page, size in filled.items() if size >= _HUGE_PAGE // 2]
    threading.Thread(target=_collapse, args=[pages], name="jaxmodels-pages", daemon=True).start()


def _collapse(pages: list[int]) -> None:
    """No address or value changes, so it does no harm if an array has since been freed."""
    madvise = ctypes.CDLL(None).madvise
    for page in pages:
        madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
