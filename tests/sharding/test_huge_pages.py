import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.sharding.huge_pages import move_to_huge_pages

SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(not SETTING.exists(), reason="it needs Linux's transparent huge pages")
def test_arrays_keep_their_values_and_can_still_be_donated():
    arrays = [jnp.arange(size, dtype=jnp.int32) for size in (0, 3, 400_000, 3_000_000)]
    move_to_huge_pages(arrays)
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(arrays[-1])
    for thread in threading.enumerate():
        if thread.name == "jaxmodels-pages":
            thread.join()
    assert arrays.pop().is_deleted()
    np.testing.assert_array_equal(doubled, np.arange(0, 6_000_000, 2))
    for array in arrays:
        np.testing.assert_array_equal(array, np.arange(len(array)))
