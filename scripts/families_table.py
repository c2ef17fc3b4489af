"""Write the table in docs/families.md from the registry: python scripts/families_table.py"""

import re
from pathlib import Path

from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.registry import registered

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
# The checkpoints that tests compare with transformers, by their model_type.
REAL_WEIGHTS = {
    "bart": ["facebook/bart-large-cnn", "facebook/bart-large-mnli"],
    "bert": ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"],
    "distilbert": [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
    ],
    "gpt2": ["openai-community/gpt2"],
    "gpt_neox": ["EleutherAI/pythia-160m"],
    "granitemoe": ["ibm-granite/granite-3.1-1b-a400m-instruct"],
    "idefics3": ["HuggingFaceTB/SmolVLM-256M-Instruct"],
    "llama": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
    "modernbert": ["answerdotai/ModernBERT-base"],
    "mpnet": ["sentence-transformers/all-mpnet-base-v2"],
    "roberta": ["FacebookAI/roberta-base"],
    "t5": ["google-t5/t5-small", "google/flan-t5-small"],
    "whisper": ["openai/whisper-tiny"],
    "xlm-roberta": ["FacebookAI/xlm-roberta-base"],
}


def table() -> str:
    lines = [
        "| `model_type` | `architectures` | tested on |",
        "| --- | --- | --- |",
    ]
    for model_type, classes in sorted(registered().items()):
        # A user's or a test's own classes may be registered too.
        names = [name for name, cls in classes.items() if cls.__module__.startswith("jaxmodels.")]
        names.sort(key=lambda name: not issubclass(classes[name], CausalLM))
        if names:
            real = ", ".join(name.partition("/")[2] for name in REAL_WEIGHTS.get(model_type, ()))
            lines.append(f"| `{model_type}` | {_listed(names)} | {real or 'seeded'} |")
    return "".join(f"{line}\n" for line in lines)


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), text, count=1)


def _listed(names: list[str]) -> str:
    """The first in full, and the others without the stem that they share with it."""
    stem = re.sub(r"(For[A-Z].*|(LMHead)?Model)$", "", names[0])
    others = (re.sub(rf"^{stem}", "…", name) for name in names[1:])
    return ", ".join(f"`{name}`" for name in (names[0], *others))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
