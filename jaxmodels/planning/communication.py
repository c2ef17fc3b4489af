"""An estimate of what the devices exchange."""

from typing import Any

from jaxmodels.models.sizing import LayerSample
from jaxmodels.planning.workload import Workload


def communicated_bytes(
    model: Any, sample: LayerSample, work: Workload, sizes: dict[str, int]
) -> int:
    """The results of one device's collectives, for each token that it works on."""
    config, layers = model.config, sum(sample.counts)
    sums = 1 + layers * config.sums_in_a_block
    if work.train:
        # The input of each column-parallel layer, and of the head, gets a gradient from all.
        sums += 1 + layers * (2 + len(getattr(config, "adapter_options", ())))
        # A block's last sum isn't computed again, unless a norm follows it.
        sums += layers * (config.sums_in_a_block - config.is_causal) * work.rematerialize
    over_tp = sums * config.hidden_size * model.dtype.itemsize if work.tp > 1 else 0

    over_dp = sizes["gradients"] if work.dp > 1 else 0
    if work.fully_sharded:
        over_dp = work.dp * (over_dp + sizes["weights"] * (1 + work.rematerialize))
    return over_tp + round(over_dp / (work.rows * work.sequence_length))
