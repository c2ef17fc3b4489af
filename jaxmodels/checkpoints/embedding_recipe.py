"""How a checkpoint's sentence-transformers files say that it embeds, and `jm.pooling_head`.

A setting that would change the vectors is either followed or refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer, normalizers

from jaxmodels.checkpoints.embedding_files import (
    KNOWN_MODULES,
    MODULES,
    SETTINGS,
    TEXT_SETTINGS,
    WEIGHTS,
    require_known_recipe,
)
from jaxmodels.errors import JaxModelsError, Json, require_int, unknown
from jaxmodels.modeling.base import M, Model, require_model
from jaxmodels.modeling.pooling import (
    POOLINGS,
    TORCH_ACTIVATIONS,
    Dense,
    Normalize,
    PoolingHead,
    Step,
    Truncate,
)
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.sharding.parameters import copied

Files = Mapping[str, Json]  # a model's side files, by name

# The switch that older files have for each pooling. Several are joined in this order.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings that change what the model reads or gives, each with the one value that we follow.
_FIXED_TEXT_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **dict.fromkeys(["processing_kwargs", "query_length", "document_length", "query_expansion"]),
    **dict.fromkeys(["model_args", "tokenizer_args", "config_args"]),
    **dict.fromkeys(["model_kwargs", "processor_kwargs", "config_kwargs"]),
}
_FIXED_STEP_SETTINGS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


def pooling_head(model: Model) -> PoolingHead:
    """The head that turns a model's hidden states into the vectors that `jm.embed` gives.

    Call it as `head(last_hidden_state, attention_mask)`, in a loss that trains an embedder. It
    follows the checkpoint's sentence-transformers files, which `jm.save` keeps, and without those
    takes an encoder's mean or a decoder's last token. Its Dense layers, if any, aren't trained.
    """
    require_model(model)
    require_embedder(model)
    return Recipe.of(model).head()


def require_embedder(model: Model) -> None:
    """Refuse a sequence classifier. Nothing in a checkpoint tells a cross-encoder from another."""
    if not isinstance(type(model).task, SequenceClassification):
        return
    if len(model.config.labels) == 1:
        kind, advice = "a reranker or a reward model", "Score texts with jm.rerank or classify."
    else:
        kind, advice = "a classifier or a cross-encoder", "Score texts or pairs with classify."
    raise JaxModelsError(
        f"This model is {kind}: it was trained to give scores, and its vectors don't measure "
        f"similarity. {advice}",
        python_advice="To embed with its hidden states anyway, choose a pooling.",
    )


@dataclass(frozen=True)
class Recipe:
    """All that decides a text's vector, beside the model's weights and its tokenizer."""

    poolings: tuple[str, ...]
    steps: tuple[Step, ...] = ()  # that follow the pooling
    pools_prompt: bool = True
    max_length: int | None = None
    cuts: bool = True  # whether a long text's vector is defined as that of its start
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @classmethod
    def of(cls, model: Model) -> "Recipe":
        files = model.side_files
        require_known_recipe(files)
        if MODULES in files:
            return _read_recipe(files)
        if model.config.is_causal:  # only its last token has seen the whole text
            return cls(("lasttoken",), cuts=False)
        return cls(("mean",))

    def head(self, pooling: str | None = None, normalize: bool | None = None) -> PoolingHead:
        """Each argument overrides the recipe, unless it is None."""
        poolings = self.poolings if pooling is None else (pooling,)
        for name in poolings:
            if not isinstance(name, str) or name not in POOLINGS:
                raise JaxModelsError(unknown("The pooling", name, POOLINGS))
        if normalize is None:
            return PoolingHead(poolings, self.steps)
        if normalize:
            return PoolingHead(poolings, (*self.steps, Normalize()))
        return PoolingHead(poolings, _without_final_normalizing(self.steps))

    def prompt(self, name: str | None) -> str:
        """The text of this prompt, or of the default one."""
        if name is None:
            name = self.default_prompt_name
        if name is None:
            return ""
        if not self.prompts:
            raise JaxModelsError(f"This model has no named prompts, so none is called {name!r}.")
        if not isinstance(name, str) or name not in self.prompts:
            raise JaxModelsError(unknown("The prompt", name, self.prompts))
        return self.prompts[name] or ""

    def apply_casing(self, backend: Tokenizer) -> None:
        """In the normalizer, as in sentence-transformers, so that "[SEP]" in a text stays whole."""
        if self.lower_case:
            first, rest = normalizers.Lowercase(), backend.normalizer
            backend.normalizer = first if rest is None else normalizers.Sequence([first, rest])

    def unpooled_tokens(self, name: str | None, backend: Tokenizer, special_ids: list[int]) -> int:
        """How many of a text's first tokens are read but not pooled, under this prompt.

        Those are the prompt's with the special tokens before it, but not the one that would end it.
        """
        prompt = self.prompt(name)
        if self.pools_prompt or not prompt:
            return 0
        ids = backend.encode(prompt).ids
        return len(ids) - 1 if ids and ids[-1] in special_ids else len(ids)


def with_stated_recipe(model: M) -> M:
    """The same model, with files that tell sentence-transformers how we pool it, if it has none."""
    if MODULES in model.side_files:
        return model
    poolings = Recipe.of(model).poolings
    switches = {switch: name in poolings for name, switch in _POOLING_SWITCHES.items()}
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    stated = copied(model)
    stated.side_files = {
        **model.side_files,
        MODULES: modules,
        "1_Pooling/config.json": {"word_embedding_dimension": model.config.hidden_size, **switches},
    }
    return stated


def _without_final_normalizing(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """What a Dense layer is given stays normalized, since it was trained on that."""
    dense_places = [place for place, step in enumerate(steps) if isinstance(step, Dense)]
    after_dense = dense_places[-1] + 1 if dense_places else 0
    final_steps = [step for step in steps[after_dense:] if not isinstance(step, Normalize)]
    return *steps[:after_dense], *final_steps


def _read_recipe(files: Files) -> Recipe:
    kinds = [str(module["type"]).rpartition(".")[2] for module in files[MODULES]]
    folders = [module["path"] for module in files[MODULES]]
    _require_known_modules(kinds)

    pooling_settings = _required_file(files, f"{folders[1]}/config.json")
    text_settings = _checked_file(files, TEXT_SETTINGS, _FIXED_TEXT_SETTINGS)
    settings = files.get(SETTINGS, {})
    steps = [
        _read_step(files, kind, folder)
        for kind, folder in zip(kinds[2:], folders[2:], strict=True)
        if kind != "Dropout"
    ]
    if settings.get("truncate_dim") is not None:
        require_int("truncate_dim", settings["truncate_dim"], 1)
        steps.append(Truncate(settings["truncate_dim"]))
    return Recipe(
        poolings=_read_poolings(pooling_settings),
        steps=tuple(steps),
        pools_prompt=bool(pooling_settings.get("include_prompt", True)),
        max_length=text_settings.get("max_seq_length"),
        lower_case=bool(text_settings.get("do_lower_case")),
        prompts=settings.get("prompts") or {},
        default_prompt_name=settings.get("default_prompt_name"),
    )


def _require_known_modules(kinds: list[str]) -> None:
    unsupported = set(kinds) - set(KNOWN_MODULES)
    if unsupported:
        raise JaxModelsError(
            f"This model's embeddings need a {min(unsupported)} module, which isn't supported."
        )
    opening = ["Transformer", "Pooling"]
    if kinds[:2] != opening or any(kind in opening for kind in kinds[2:]):
        raise JaxModelsError(f"{MODULES} needs one Transformer module, and then one Pooling.")


def _read_poolings(settings: Mapping[str, Json]) -> tuple[str, ...]:
    switched_on = [name for name, switch in _POOLING_SWITCHES.items() if settings.get(switch)]
    stated = settings.get("pooling_mode") or switched_on or "mean"
    return (stated,) if isinstance(stated, str) else tuple(stated)


def _read_step(files: Files, kind: str, folder: str) -> Step:
    _checked_file(files, f"{folder}/config.json", _FIXED_STEP_SETTINGS)
    return Normalize() if kind == "Normalize" else _read_dense(files, folder)


def _read_dense(files: Files, folder: str) -> Dense:
    settings = _required_file(files, f"{folder}/config.json")
    torch_path = str(settings.get("activation_function", "torch.nn.Tanh"))
    activation = torch_activation(f"In {folder}, the activation", torch_path)

    inputs, outputs = settings.get("in_features"), settings.get("out_features")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", True):
        shapes["linear.bias"] = (outputs,)
    arrays = getattr(files.get(f"{folder}/{WEIGHTS}"), "arrays", {})
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise JaxModelsError(f"By its config.json, {folder}/{WEIGHTS} must hold just {shapes}.")

    weight = arrays["linear.weight"].astype(np.float32)
    bias = arrays.get("linear.bias", np.zeros(len(weight))).astype(np.float32)
    return Dense(weight, bias, activation)


def torch_activation(what: str, path: str) -> str:
    """The key in `TORCH_ACTIVATIONS` of a module that files name as in "torch.nn.Tanh"."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in TORCH_ACTIVATIONS:
        raise JaxModelsError(unknown(what, path, TORCH_ACTIVATIONS))
    return name


def _required_file(files: Files, name: str) -> Json:
    if name not in files:
        raise JaxModelsError(f"{name} is missing, and {MODULES} needs it.")
    return files[name]


def _checked_file(files: Files, name: str, fixed_settings: Mapping[str, Json]) -> Json:
    """The settings in this file, if there is one. It mustn't depart from `fixed_settings`."""
    settings = files.get(name, {})
    for key, value in fixed_settings.items():
        if settings.get(key) and settings[key] != value:
            raise JaxModelsError(
                f"{name} sets {key} to {settings[key]!r:.200}, which isn't supported."
            )
    return settings
