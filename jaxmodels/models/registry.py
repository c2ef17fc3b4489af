"""Which class serves each name in a config's `architectures`."""

from collections.abc import Mapping
from typing import Any

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.models.base import Model
from jaxmodels.models.bert import heads
from jaxmodels.models.bert.model import BertModel
from jaxmodels.models.gptj.model import GPTJForCausalLM, GPTJModel
from jaxmodels.models.llama.model import LlamaForCausalLM, LlamaModel
from jaxmodels.models.magma.model import Magma

_LLAMA: dict[str, type[Model]] = {"ForCausalLM": LlamaForCausalLM, "Model": LlamaModel}
_GPTJ: dict[str, type[Model]] = {"ForCausalLM": GPTJForCausalLM, "Model": GPTJModel}
_BERT: dict[str, type[Model]] = {
    "Model": BertModel,
    "ForMaskedLM": heads.BertForMaskedLM,
    "ForPreTraining": heads.BertForPreTraining,
    "ForSequenceClassification": heads.BertForSequenceClassification,
    "ForTokenClassification": heads.BertForTokenClassification,
    "ForQuestionAnswering": heads.BertForQuestionAnswering,
}

# model_type: the stem of transformers' class names, and our class for each ending, default first.
FAMILIES: dict[str, tuple[str, dict[str, type[Model]]]] = {
    "bert": ("Bert", _BERT),
    "gpt_neo": ("GPTNeo", _GPTJ),  # only as finetuneanon's GPT-J
    "gptj": ("GPTJ", _GPTJ),
    "llama": ("Llama", _LLAMA),
    "magma": ("Magma", {"": Magma}),
    "mistral": ("Mistral", _LLAMA),
    "qwen2": ("Qwen2", _LLAMA),
    "qwen3": ("Qwen3", _LLAMA),
}


def model_class(entries: Mapping[str, Any]) -> type[Model]:
    """The class that the contents of a config.json ask for."""
    kind, names = entries.get("model_type"), entries.get("architectures")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise JaxModelsError(unknown("model_type", kind, FAMILIES, guess=False))  # gpt2 is no typo
    stem, classes = FAMILIES[kind]
    if not names:
        return next(iter(classes.values()))
    name = names[0] if isinstance(names, list) else names
    # Any of the family's stems, in any case: early files say "LLaMA", and Mistral's say "Llama".
    # An adapter tells only the ending.
    stems = [each for each, theirs in FAMILIES.values() if theirs is classes]
    for ending, found in classes.items():
        if str(name).lower() in [(each + ending).lower() for each in ["", *stems]]:
            return found
    raise JaxModelsError(unknown("the architecture", name, [stem + ending for ending in classes]))


def is_users_own(architecture: Any) -> bool:
    """Whether it is a model class that no checkpoint names."""
    known = [cls for _, classes in FAMILIES.values() for cls in classes.values()]
    is_model = isinstance(architecture, type) and issubclass(architecture, Model)
    return is_model and architecture not in known


def architecture(model: Model) -> str:
    """transformers' name for the class of `model`."""
    stem, classes = FAMILIES.get(model.config.model_type, ("", {}))
    for ending, found in classes.items():
        if isinstance(model, found):
            return stem + ending
    raise JaxModelsError(
        f"A {type(model).__name__} has no checkpoint format, since it isn't in the registry. "
        "Train it with jm.train_step, and store its state_dict()."
    )
