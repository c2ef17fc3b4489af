"""What peft's adapter_config.json says about a LoRA adapter, and which of its options we refuse."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from jaxmodels.checkpoints.peft_experts import PARAMETERS
from jaxmodels.errors import Json, is_int, is_number

# Options under which the same tensors mean something else, or that add tensors with no place here.
_UNSUPPORTED = (
    *("use_qalora", "use_bdlora", "lora_bias", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_INITIALIZERS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def config_problems(config: Mapping[str, Json]) -> Iterator[str]:
    kind = config.get("peft_type")
    if kind != "LORA":
        yield f"peft_type is {kind!r}, and only LORA is supported"
        return
    yield from (f"{name} isn't supported" for name in _UNSUPPORTED if config.get(name))
    if not all(str(name).endswith(PARAMETERS) for name in config.get("target_parameters") or ()):
        yield "target_parameters isn't supported, except for experts and their routers"
    if config.get("bias", "none") != "none":
        yield f"bias={config['bias']!r} isn't supported"
    initializer = config.get("init_lora_weights", True)
    if initializer not in _INITIALIZERS_THAT_KEEP_THE_BASE:
        yield f"init_lora_weights={initializer!r} also changed the base model's weights"
    if not isinstance(config.get("modules_to_save") or [], list):
        yield "modules_to_save must be a list of names"
    yield from _number_problems(config, "r", "rank_pattern", partial(is_int, minimum=1))
    yield from _number_problems(
        config, "lora_alpha", "alpha_pattern", partial(is_number, minimum=1e-30)
    )


def _number_problems(
    config: Mapping[str, Json], key: str, patterns_key: str, is_valid: Callable[[Json], bool]
) -> Iterator[str]:
    """Those of a number, and of the table that overrides it for some modules."""
    patterns = config.get(patterns_key) or {}
    if not (isinstance(patterns, dict) and all(map(_is_regular_expression, patterns))):
        yield f"{patterns_key} must map regular expressions to numbers"
    elif not all(map(is_valid, [config.get(key), *patterns.values()])):
        yield f"{key} and the values of {patterns_key} must be positive numbers"


def _is_regular_expression(text: str) -> bool:
    try:
        re.compile(text)
    except re.error:
        return False
    return True


@dataclass(frozen=True)
class Scaling:
    """The rank and the scale of each module, by its name in files.

    Attributes:
        config: One without problems.
        peft_names: What peft's patterns call a module, where that is another name.
    """

    config: Mapping[str, Json]
    peft_names: Mapping[str, str] = field(default_factory=dict)

    def rank(self, module: str) -> int:
        return self._by_pattern("rank_pattern", module, self.config["r"])

    def alpha_at(self, rank: int) -> float:
        """The alpha that gives plain LoRA of this rank the config's usual scale."""
        if rank == self.config["r"] and not self.config.get("use_rslora"):
            return self.config["lora_alpha"]  # without a rounding error
        return self._usual_scale * rank

    def relative_scale(self, module: str) -> float:
        """The module's scale over the usual one."""
        alpha = self._by_pattern("alpha_pattern", module, self.config["lora_alpha"])
        return self._scale(alpha, self.rank(module)) / self._usual_scale

    @property
    def _usual_scale(self) -> float:
        return self._scale(self.config["lora_alpha"], self.config["r"])

    def _scale(self, alpha: float, rank: int) -> float:
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _by_pattern(self, key: str, module: str, default: Json) -> Json:
        name = self.peft_names.get(module, module)
        for ending, value in (self.config.get(key) or {}).items():
            if re.match(rf"(.*\.)?({ending})$", name):
                return value
        return default
