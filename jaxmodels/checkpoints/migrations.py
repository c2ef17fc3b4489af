"""Every migration of stored data: what earlier releases saved, as this one reads it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.errors import JsonObject
from jaxmodels.locations.paths import AnyPath, local_file
from jaxmodels.lora.adapt import is_lora
from jaxmodels.sharding.tensors import Tensor
from jaxmodels.text.special_tokens import SpecialTokens
from jaxmodels.text.tokenizing import opening_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Training runs. Each saved training state describes its run in JSON, which is called `run` here.


class RunRules(NamedTuple):
    """The rules that a training run began under, and keeps until it ends.

    To change one of them midway would give a model that neither release would have trained.
    """

    version: int = 2

    @property
    def is_from_release_0_1(self) -> bool:
        return self.version == 1

    @property
    def optimizer_sees_stored_arrays(self) -> bool:
        """Rather than the checkpoint's tensors. A state such as Muon's has the shapes it saw."""
        return self.is_from_release_0_1

    @property
    def reference_has_no_lora(self) -> bool:
        """A loss's reference is the base model, rather than the model as training began."""
        return self.is_from_release_0_1

    @property
    def one_output_is_regression(self) -> bool:
        """Even for labels that are all 0 or 1, which otherwise get binary cross-entropy."""
        return self.is_from_release_0_1

    @property
    def cuts_long_rows(self) -> bool:
        """Even without a `max_length`."""
        return self.is_from_release_0_1


def migrate_run(run: JsonObject, run_file: AnyPath) -> JsonObject:
    """`run`, which was read from `run_file`, with the entries that release 0.1 left out."""
    # The earliest runs could use neither preferences nor packing.
    migrated = {"version": 1, "dpo_beta": None, "packing": None} | run
    if "began" not in run:
        saved_at = datetime.fromtimestamp(local_file(run_file).stat().st_mtime)
        migrated["began"] = saved_at.isoformat()
    return migrated


def first_block_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that the earliest runs recorded as `weights`. Later runs record `all_weights`."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if "layers.0." in name and not is_lora(name)
    }


def was_tokenized_wrongly(
    run: JsonObject, tokenizer: "PreTrainedTokenizerBase", rows: Iterable[object]
) -> bool:
    """Whether release 0.1 saved `run`, and gave these rows other tokens than they get today.

    That release let a tokenizer close a prompt with EOS, and a message spell a control token.
    The checksum of such a run's data can't be reproduced, and must not keep it from resuming.
    """
    if "release" in run:
        return False
    if tokenizer.encode("") != opening_ids(tokenizer):
        return True
    added_tokens = SpecialTokens(tokenizer).added
    return any(added_tokens.search(str(row)) for row in rows)
