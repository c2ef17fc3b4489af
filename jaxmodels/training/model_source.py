"""The model that `jm.finetune` and `jm.evaluate` start from.

A caller gives a model, a function that loads one, or a checkpoint's name. Each becomes a
`ModelSource`, so that rows can be checked against an abstract model before any weight is fetched.
For a name, the rows and the options also decide the head, LoRA and the dtype to load in.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeGuard, cast

from jaxmodels.checkpoints import loading
from jaxmodels.checkpoints.embedding_recipe import require_embedder
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.data.labels import labels_for_head
from jaxmodels.data.row_formats import NamedRow
from jaxmodels.data.rows import Rows
from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.locations.paths import Location
from jaxmodels.lora.adapt import add_lora, lora_layers
from jaxmodels.modeling.base import Model, require_model, require_weights
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.registry import family_of
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.training.reporting import Reporter
from jaxmodels.training.settings import Settings
from jaxmodels.training.trainable import default_kind

Loader = Callable[..., Model]  # takes the keywords of `jm.load`, of which `abstract` is one
ModelOrName = Model | Loader | Location


class ModelSource(NamedTuple):
    abstract: Model  # to check rows and options against. It has weights if the caller's had
    load: Callable[[], Model]


class BaseName(NamedTuple):
    """How a saved LoRA adapter names the model that it changes."""

    base_model: Location | None
    revision: str | None


def is_name(model: ModelOrName) -> TypeGuard[Location]:
    return isinstance(model, str | os.PathLike)


def source_of(model: ModelOrName) -> ModelSource:
    """For a model, or a function that loads one."""
    if callable(model) and not isinstance(model, Model):
        abstract = model(abstract=True)
        require_model(abstract)
        return ModelSource(abstract, partial(model, abstract=False))
    loaded = cast(Model, model)
    require_weights(loaded)
    return ModelSource(loaded, lambda: loaded)


def refuse_options_for_names(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise JaxModelsError(
                f"{name} applies to a model that is given by its name or folder. "
                "Pass that, or prepare the model yourself with jm.load and jm.add_lora."
            )


@dataclass(frozen=True)
class NamedModel:
    """A checkpoint on the hub or in a folder, on its way to being the model that a run needs."""

    name: Location
    load: Loader  # with the name bound to it, and whatever has been decided so far
    adapter: Adapter | None  # if the checkpoint is a LoRA adapter
    base_name: BaseName
    reporter: Reporter

    @classmethod
    def open(
        cls, name: Location, revision: str | None, load: Loader | None, reporter: Reporter
    ) -> "NamedModel":
        load = partial(load or loading.load, name, revision=revision, progress=reporter.progress)
        adapter = None
        if lora_layers(load(abstract=True)):
            adapter = open_checkpoint(name, revision).lora
        base_name = (name, revision) if adapter is None else adapter.folder.base_name()
        return cls(name, load, adapter, BaseName(*base_name), reporter)

    def with_new_adapters(self, adapters: Mapping[str, Json], train: str | None) -> "NamedModel":
        if train == "lora" or (train is None and self.adapter is not None):
            raise JaxModelsError(
                "adapters (--adapter) makes new weights, which training LoRA would leave untrained."
            )
        existing = getattr(self.load(abstract=True).config, "adapter_config", None) or {}
        return self._loading_with(adapters={**existing, **adapters}, fresh="adapters")

    def with_head_for(self, rows: Rows, eval_rows: Rows | None, train: str | None) -> "NamedModel":
        """An encoder or a classifier gets the head that the rows need. A language model stays.

        For pairs, any model loses its head, which training an embedder would leave useless.
        """
        model = self.load(abstract=True)
        for each in filter(None, (rows, eval_rows)):
            each.prepare_for(model)
        row_format = rows.usual_format()
        if row_format == "pair":
            has_head = type(model).task is not None and self.adapter is None
            require_embedder(model)
            return self._loading_with(architecture="Model") if has_head else self
        if predicts_next_token(model):
            return self
        if row_format == "preference":
            return self.as_reward_model()
        head_class = _class_that_learns_from(row_format, model)
        if head_class is None:
            return self  # the rows are refused when they are tokenized
        if issubclass(head_class, Seq2SeqLM):  # whose head is its embedding matrix, or is stored
            return self._loading_with(architecture=head_class)
        if row_format == "text" and train == "lora" and not hasattr(model, "head"):
            raise JaxModelsError(
                f"{self.name} has no masked-token head, and LoRA wouldn't train one. "
                'Use train="all" (--train all).'
            )
        with_head = self._loading_with(architecture=head_class, fresh="head")
        if row_format not in ("label", "tags"):
            return with_head

        current_labels = model.config.labels if head_class is type(model) else ()
        labels = labels_for_head(_extra_pass(rows, eval_rows), current_labels)
        if labels == current_labels:
            return with_head
        if self.adapter is not None and self.adapter.head_paths(model):
            raise JaxModelsError(f"{self.name} has a head for other labels. Start from its base.")
        wanted = "a number" if len(labels) == 1 else ", ".join(map(repr, labels))
        self.reporter.say(f"Training a new head, for {wanted:.200}.")
        return with_head._loading_with(labels=labels)

    def as_reward_model(self) -> "NamedModel":
        """With a classifier that has one output: its own, or else a new one."""
        model = self.load(abstract=True)
        head_class = _class_that_learns_from("label", model)
        if head_class is None or (head_class is type(model) and len(model.config.labels) == 1):
            return self
        if self.adapter is not None and self.adapter.head_paths(model):
            raise JaxModelsError(f"{self.name} has a head for other labels. Start from its base.")
        self.reporter.say("Training a new head, for a reward.")
        return self._loading_with(architecture=head_class, fresh="head", labels=("reward",))

    def for_training(
        self, settings: Settings, train: str | None, lora: Mapping[str, Json], *, merge: bool
    ) -> tuple[ModelSource, Settings]:
        """The model with any new LoRA, and the settings with `train` and `dtype` decided."""
        model = self.load(abstract=True)
        train = train or default_kind(model)
        self._check_lora_options(lora, train)

        dtype = settings.dtype or model.dtype.name
        if dtype == "float16":
            self.reporter.say("Training in float32, since float16 loses small gradients.")
            dtype = "float32"
        # Weights that change are loaded in float32, or the changes would be rounded away.
        load_dtype = "float32" if train == "all" or merge else dtype
        needs_lora = train == "lora" and self.adapter is None

        def load(*, abstract: bool) -> Model:
            loaded = self.load(abstract=abstract, dtype=load_dtype, seed=settings.seed)
            return add_lora(loaded, **{"seed": settings.seed, **lora}) if needs_lora else loaded

        return source_of(load), replace(settings, train=train, dtype=dtype)

    def _loading_with(self, **options: object) -> "NamedModel":
        return replace(self, load=partial(self.load, **options))

    def _check_lora_options(self, lora: Mapping[str, Json], train: str) -> None:
        _, *known = inspect.signature(add_lora).parameters
        if not isinstance(lora, Mapping):
            raise JaxModelsError(f'lora must be a dict such as {{"rank": 8}}, not {lora!r:.40}.')
        for name in lora:
            if name not in known:
                raise JaxModelsError(f"{unknown('The LoRA option', name, known)}.")
            if train != "lora":
                flag = f"--lora-{name.removesuffix('s')}"
                raise JaxModelsError(
                    f'LoRA\'s {name} needs train="lora" ({flag} needs --train lora).'
                )
            if self.adapter is not None:
                raise JaxModelsError(
                    f"{self.name} is a LoRA adapter already, so its {name} can't be changed."
                )


def _class_that_learns_from(row_format: str | None, model: Model) -> type[Model] | None:
    """The model's own class if that does, or else another of its family."""
    for cls in (type(model), *family_of(model.config).values()):
        if cls.task is not None and row_format in cls.task.row_formats:
            return cls
    return None


def _extra_pass(rows: Rows, eval_rows: Rows | None) -> Iterator[NamedRow]:
    """All the rows, in a way that leaves them to be read again."""
    for source in (rows, eval_rows):
        if source is not None:
            source.allow_several_passes()
            yield from source
