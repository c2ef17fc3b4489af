"""How a checkpoint's sentence-transformers files say that it embeds. The rest is refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmodels.checkpoints.embedding_files import (
    KNOWN_MODULES,
    MODULES,
    SETTINGS,
    TEXT_SETTINGS,
    WEIGHTS,
    require_known_recipe,
)
from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.layers.feed_forward import ACTIVATIONS

# With the switch that older files have for each. Several are joined in this order.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "Sigmoid": jax.nn.sigmoid,
    "ReLU": ACTIVATIONS["relu"],
    "GELU": ACTIVATIONS["gelu"],
    "SiLU": ACTIVATIONS["silu"],
}
# Settings that change what the model reads or gives, each with the one value that we follow.
_PLAIN_TEXT = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **dict.fromkeys(["processing_kwargs", "query_length", "document_length", "query_expansion"]),
    **dict.fromkeys(["model_args", "tokenizer_args", "config_args"]),
    **dict.fromkeys(["model_kwargs", "processor_kwargs", "config_kwargs"]),
}
_ON_THE_POOLED = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


class Normalize(struct.PyTreeNode):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12)


class Truncate(struct.PyTreeNode):
    width: int = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x[:, : self.width]


class Dense(struct.PyTreeNode):
    weight: np.ndarray
    bias: np.ndarray
    activation: str = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1] != self.weight.shape[1]:
            raise JaxModelsError(
                f"This model's Dense layer takes {self.weight.shape[1]} values, and is given "
                f"{x.shape[1]}. Leave the pooling as the checkpoint has it."
            )
        product = jnp.matmul(x, self.weight.T, precision="highest")
        return _ACTIVATIONS[self.activation](product + self.bias)


Step = Normalize | Truncate | Dense


@dataclass(frozen=True)
class Recipe:
    pooling: tuple[str, ...]
    steps: tuple[Step, ...] = ()  # that follow the pooling
    pools_prompt: bool = True
    max_length: int | None = None
    cuts: bool = True  # whether a long text's vector is defined as that of its start
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @classmethod
    def read(cls, files: Mapping[str, Any], *, is_causal: bool) -> "Recipe":
        require_known_recipe(files)
        if MODULES not in files:  # only a decoder's last token has seen the whole text
            return cls(("lasttoken" if is_causal else "mean",), cuts=not is_causal)
        modules = [(str(m["type"]).rpartition(".")[2], m["path"]) for m in files[MODULES]]
        kinds = [kind for kind, _ in modules]
        if others := {*kinds} - {*KNOWN_MODULES}:
            raise JaxModelsError(
                f"This model's embeddings need a {min(others)} module, which isn't supported."
            )
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[:2]} & {*kinds[2:]}:
            raise JaxModelsError(f"{MODULES} needs one Transformer module, and then one Pooling.")
        pooling = _settings(files, f"{modules[1][1]}/config.json", {}, needed=True)
        switched_on = [mode for mode, key in POOLINGS.items() if pooling.get(key)]
        modes = pooling.get("pooling_mode") or switched_on or "mean"
        text, general = _settings(files, TEXT_SETTINGS, _PLAIN_TEXT), files.get(SETTINGS, {})
        steps = [_step(files, kind, path) for kind, path in modules[2:] if kind != "Dropout"]
        if (width := general.get("truncate_dim")) is not None:
            require_int("truncate_dim", width, 1)
            steps.append(Truncate(width))
        return cls(
            pooling=(modes,) if isinstance(modes, str) else tuple(modes),
            steps=tuple(steps),
            pools_prompt=bool(pooling.get("include_prompt", True)),
            max_length=text.get("max_seq_length"),
            lower_case=bool(text.get("do_lower_case")),
            prompts=general.get("prompts") or {},
            default_prompt_name=general.get("default_prompt_name"),
        )

    def prompt(self, name: str | None) -> str:
        name = self.default_prompt_name if name is None else name
        if name is not None and not self.prompts:
            raise JaxModelsError(f"This model has no named prompts, so none is called {name!r}.")
        if name is not None and (not isinstance(name, str) or name not in self.prompts):
            raise JaxModelsError(unknown("The prompt", name, self.prompts))
        return "" if name is None else self.prompts[name] or ""

    def steps_with(self, normalize: bool | None) -> tuple[Step, ...]:
        """`normalize` overrides whether the result is, but not what a Dense layer is given."""
        if normalize is None:
            return self.steps
        if normalize:
            return *self.steps, Normalize()
        last = max((i for i, step in enumerate(self.steps) if isinstance(step, Dense)), default=-1)
        return tuple(s for i, s in enumerate(self.steps) if i < last or s != Normalize())


def _step(files: Mapping[str, Any], kind: str, path: str) -> Step:
    plain = _ON_THE_POOLED | {"use_residual": False}
    settings = _settings(files, f"{path}/config.json", plain, needed=kind == "Dense")
    if kind == "Normalize":
        return Normalize()
    stated = str(settings.get("activation_function", "torch.nn.Tanh"))
    if not stated.startswith("torch.") or stated.rpartition(".")[2] not in _ACTIVATIONS:
        raise JaxModelsError(unknown(f"In {path}, the activation", stated, _ACTIVATIONS))
    inputs, outputs = settings.get("in_features"), settings.get("out_features")
    wanted: dict[str, tuple] = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", True):
        wanted["linear.bias"] = (outputs,)
    arrays = getattr(files.get(f"{path}/{WEIGHTS}"), "arrays", {})
    if {name: array.shape for name, array in arrays.items()} != wanted:
        raise JaxModelsError(f"By its config.json, {path}/{WEIGHTS} must hold just {wanted}.")
    weight = arrays["linear.weight"].astype(np.float32)
    bias = arrays.get("linear.bias", np.zeros(len(weight))).astype(np.float32)
    return Dense(weight, bias, stated.rpartition(".")[2])


def _settings(
    files: Mapping[str, Any], name: str, fixed: Mapping[str, Any], *, needed: bool = False
) -> Mapping[str, Any]:
    if needed and name not in files:
        raise JaxModelsError(f"{name} is missing, and {MODULES} needs it.")
    settings = files.get(name, {})
    for key, value in fixed.items():
        if settings.get(key) and settings[key] != value:
            raise JaxModelsError(
                f"{name} sets {key} to {settings[key]!r:.200}, which isn't supported."
            )
    return settings
