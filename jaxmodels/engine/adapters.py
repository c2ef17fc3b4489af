"""The LoRA adapters that an engine offers by name, each with the settings in its own folder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.locations.paths import Location
from jaxmodels.lora.switching import with_adapters
from jaxmodels.modeling.base import GENERATION_CONFIG
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.sharding.tensors import Tensor
from jaxmodels.text.template import replace_chat_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class OfferedAdapter:
    """An adapter's folder. Training may have taught it another EOS, or another chat template.

    A `chat_template` takes the place of its own.
    """

    def __init__(self, location: Location, chat_template: str | None = None) -> None:
        self._location = location
        self._chat_template = chat_template
        folder = Folder.find(location, None)
        self.weights = _in_memory(Adapter.open(folder))
        self.generation_config: Mapping[str, Json] | None = None
        if GENERATION_CONFIG in folder.files:
            self.generation_config = folder.json(GENERATION_CONFIG)

    def __reduce__(self) -> tuple[type, tuple[Location, str | None]]:
        """Another host opens the folder itself."""
        return OfferedAdapter, (self._location, self._chat_template)

    def tokenizer(self, base: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        """The one saved with the adapter. Mostly that is a copy of `base`, which then serves."""
        saved = self._saved_tokenizer
        if saved is None or _definition(saved) == _definition(base):
            return base
        return saved

    @cached_property
    def _saved_tokenizer(self) -> "PreTrainedTokenizerBase | None":
        if not has_tokenizer(self._location, None):
            return None
        tokenizer = load_tokenizer(self._location)
        if self._chat_template is not None:
            replace_chat_template(tokenizer, self._chat_template)
        return tokenizer


def open_adapters(
    sources: Mapping[str, Location | OfferedAdapter] | None,
) -> dict[str, OfferedAdapter]:
    """Those that are open already are kept, so that each folder is read once."""
    if sources is None:
        return {}
    if not isinstance(sources, Mapping):
        raise JaxModelsError('adapters must be a dict like {"my-name": "./my-adapter"}.')
    return {
        name: source if isinstance(source, OfferedAdapter) else OfferedAdapter(source)
        for name, source in sources.items()
    }


def adapted_model(
    model: CausalLM, adapters: Mapping[str, OfferedAdapter]
) -> tuple[CausalLM, np.ndarray]:
    """`model` with all the adapters side by side, and the table of which ranks each owns."""
    attached = {name: adapter.weights.attach(model) for name, adapter in adapters.items()}
    for name, adapted in attached.items():
        _require_same_image_settings(name, adapted, model)
    return with_adapters(model, attached)


def _require_same_image_settings(name: str, adapted: CausalLM, base: CausalLM) -> None:
    """An engine prepares every request's images as its base does."""
    if not (isinstance(adapted, ImageTextModel) and isinstance(base, ImageTextModel)):
        return
    entries, base_entries = adapted.preprocessor_config, base.preprocessor_config
    if entries == base_entries or not entries or not base_entries:
        return
    # Two files may spell the same settings differently, as when one leaves out the defaults.
    settings = base.settings_class.of(adapted.side_files, base.config)
    differences = settings.differences(base.settings_class.of(base.side_files, base.config))
    if differences:
        raise JaxModelsError(
            f"The adapter {name!r} has other image settings than its base "
            f"({', '.join(differences)}), so it can't share a batch with it. Load it as the model "
            "itself with jm.load, or give the base the same preprocessor_config."
        )


def _in_memory(adapter: Adapter) -> Adapter:
    """An engine joins its adapters again when one is added, by when their files may be others."""

    def copied(tensor: Tensor) -> Tensor:
        array = np.array(tensor.read())
        return replace(tensor, read=lambda: array)

    tensors = {name: copied(tensor) for name, tensor in adapter.tensors.items()}
    return replace(adapter, tensors=tensors)


def _definition(tokenizer: "PreTrainedTokenizerBase") -> list[object]:
    """What decides how a tokenizer writes a chat and reads its reply."""
    return [
        tokenizer.chat_template,
        getattr(tokenizer, "response_template", None),
        tokenizer.special_tokens_map,
        tokenizer.get_added_vocab(),
    ]
