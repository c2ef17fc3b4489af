"""MAGMA's checkpoint names. We write the original's too."""

from dataclasses import dataclass, replace

from jaxmodels.modeling.config import Config
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.models.gptj import names as gptj
from jaxmodels.models.magma.config import MagmaConfig


@dataclass(frozen=True, kw_only=True)
class MagmaNames(gptj.GPTJNames):
    def to_write(self, config: Config) -> CheckpointNames:
        assert isinstance(config, MagmaConfig)
        return self.neo(config.adapter_options, under_lm=True)


NAMES = replace(
    MagmaNames(**vars(gptj.NAMES)),
    leftovers=rf"{gptj.NAMES.leftovers}|\.num_batches_tracked$",
    own_dtype="^image_prefix",
)
