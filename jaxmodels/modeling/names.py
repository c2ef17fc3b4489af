"""`jm.CheckpointNames`: how a family's files differ from its modules."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxmodels.errors import Json
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.config import Config, Shapes


@dataclass(frozen=True, kw_only=True)
class CheckpointNames:
    """How a family's files differ from its modules. Set it as a model's `checkpoint_names`.

    Modules mostly carry transformers' names, so this lists only the exceptions. It serves both
    loading and saving. Names are changed first; then tensors are fused, transposed and stacked.

    Attributes:
        prefix: Of the bare model within one that has a head. Files may have it or not.
        embedding: The embedding matrix, without the prefix.
        head: The output head, which a tied model doesn't store.
        leftovers: A pattern for buffers that old files hold and nothing needs.
        towers: A pattern for the tensors of parts that this class doesn't run, such as an audio
            encoder. They stay off the devices, and saving writes them back.
        extra_layers: The config's entry that counts any layers stored past the last, such as for
            multi-token prediction. They are kept as towers are.
        renames: Patterns in our paths, and what files have in their place. Applied in order.
        fused: Modules that files have in place of several of ours, whose outputs follow one
            another, as in `{"qkv": ("q_proj", "k_proj", "v_proj")}`.
        interleaved: The same, where the outputs take turns: one KV head's group at a time for
            attention, and one row at a time for a feed-forward.
        transposed: Modules whose weight is stored as (inputs, outputs).
        stacked: Lists of modules that files hold as one, with a leading axis in place of a number.
        final_renames: Patterns in the names that result from all of the above, and what files have
            in their place. For a tensor that isn't a module's weight or bias there.
        old_spellings: Patterns in old files, and what new ones have in their place.
        twins: Tensors with a second name, which wins when both are there and which files of an
            untied model need.
        fresh: For each value of `jm.load`'s `fresh`, a pattern for the paths that it may create.
            Paths that match with the same text are created together or not at all.
        refused_by_peft: Modules on which peft allows no LoRA, and which so get none by default.
        own_dtype: A pattern for tensors that don't follow the model's dtype.
        peft_transposes_experts: Whether peft takes the experts' inputs for their outputs, as it
            does where they are transposed and transformers' module doesn't say so.
        when_quantized: The names that a quantized model is saved under, if those are others.
    """

    prefix: str = "model."
    embedding: str = "embed_tokens.weight"
    head: str = "lm_head.weight"
    leftovers: str = "$^"
    towers: str = "$^"
    extra_layers: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    interleaved: Mapping[str, Sequence[str]] = field(default_factory=dict)
    transposed: Sequence[str] = ()
    stacked: Sequence[str] = ()
    final_renames: Mapping[str, str] = field(default_factory=dict)
    old_spellings: Mapping[str, str] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)
    fresh: Mapping[str, str] = field(default_factory=dict)
    refused_by_peft: Sequence[str] = ()
    own_dtype: str = "$^"
    peft_transposes_experts: bool = False
    when_quantized: "CheckpointNames | None" = None

    def to_read(self, names: Collection[str]) -> "CheckpointNames":
        """For a family with several layouts, the one that a file with these `names` has."""
        return self

    def to_write(self, config: Config) -> "CheckpointNames":
        """For a family with several layouts, the one that a model with this config is saved in."""
        return self

    def within(self, composite: Composite | None) -> "CheckpointNames":
        """Those of this language model as a part of such a checkpoint, if there is one."""
        if composite is None:
            return self
        renames = {rf"^({re.escape(self.prefix)})?(?!lm_head\.|score\.)": composite.prefix}
        if composite.prefix.endswith(f".{self.prefix}"):  # it holds the model with its head
            renames[r"^lm_head\."] = f"{composite.prefix.removesuffix(self.prefix)}lm_head."
        return replace(
            self,
            towers=f"{self.towers}|{composite.towers}",
            renames={**self.renames, **renames},
            old_spellings={r"^language_model\.(model\.)?": "", **self.old_spellings},
        )

    def check_config(self, config: Config, stored: Mapping[str, Json]) -> None:
        """Raise if `config` can't describe the checkpoint whose config.json holds `stored`."""

    def config_for(self, config: Config, shapes: Shapes) -> Config:
        """`config`, with whatever only a checkpoint's tensors can tell."""
        return config

    def towers_for(self, config: Config) -> str:
        """`towers`, for a family in which the config decides what doesn't run."""
        return self.towers

    def why_not_portable(self, config: Config) -> str | None:
        """The reason, if transformers has this family but can't run a model with this config."""
        return None

    def in_file(self, path: str) -> str:
        """The tensor that holds our `path`, perhaps among others."""
        return self.place(path)[0]

    def place(self, path: str) -> tuple[str, int]:
        """The same, and how many of those others come before it."""
        name = _substitute(self.renames, path)
        module_path, _, leaf = name.rpartition(".")
        module = module_path.rpartition(".")[2]
        for fused_module, members in {**self.fused, **self.interleaved}.items():
            if module in members:
                parents = module_path.removesuffix(module)
                return f"{parents}{fused_module}.{leaf}", members.index(module)
        return name, 0

    def final_name(self, name: str) -> str:
        """What files call a tensor, once it has been fused and stacked."""
        return _substitute(self.final_renames, name)

    def plain(self, name: str) -> str:
        """One spelling for all that a file might call a tensor."""
        return _substitute(self.old_spellings, name.removeprefix(self.prefix))

    def has_own_dtype(self, name: str) -> bool:
        """Whether it keeps the dtype that it was declared with."""
        return re.search(self.own_dtype, name) is not None

    def is_never_read(self, name: str, config: Config) -> bool:
        """Whether this config leaves it without effect, also where the towers do run."""
        return bool(re.search(self.towers_for(config), name)) and not re.search(self.towers, name)

    def is_leftover(self, name: str) -> bool:
        """Whether a file may hold it unused."""
        return re.search(self.leftovers, name) is not None


def _substitute(table: Mapping[str, str], name: str) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name
