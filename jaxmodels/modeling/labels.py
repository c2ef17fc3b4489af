"""A classifier's labels, and their form in config.json."""

from collections.abc import Sequence

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, require_int, unknown

PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
_MAX_LABELS = 2**22


def read_labels(id2label: Json, num_labels: Json) -> tuple[str, ...]:
    """The names in order, from the entries of config.json that are called so."""
    if not id2label and is_int(num_labels, 1):
        require_int("num_labels", num_labels, 1, limit=_MAX_LABELS)
        return tuple(f"LABEL_{index}" for index in range(num_labels))
    try:
        names = {int(index): str(name) for index, name in id2label.items()}
        return tuple(names[index] for index in range(len(names)))
    except (AttributeError, KeyError, ValueError):
        raise JaxModelsError("id2label must give a name to each id from 0 up") from None


def label_entries(labels: Sequence[str]) -> JsonObject:
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def label_problems(labels: object, problem_type: object) -> list[str]:
    """What a classifier can't work with. Other models pass over both settings."""
    problems = []
    are_names = isinstance(labels, tuple) and all(isinstance(label, str) for label in labels)
    if not (are_names and labels):
        problems.append(f"labels must be a list of names, not {labels!r}")
    if problem_type not in (None, *PROBLEM_TYPES):
        problems.append(unknown("problem_type", problem_type, PROBLEM_TYPES))
    return problems
