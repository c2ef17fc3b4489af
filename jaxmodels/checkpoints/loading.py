"""`jm.load`: from a hub name, a folder or a transformers model to weights on a mesh."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.checkpoints.matching import head_differs_from_table, match
from jaxmodels.checkpoints.progress import progress_bar
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.models.base import DTYPES, Model, float_dtype
from jaxmodels.models.config import Config
from jaxmodels.sharding.axes import Rules
from jaxmodels.sharding.layout import check_rules
from jaxmodels.sharding.tensors import Tensor, commonest_dtype, fill


def load(
    source: Any,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    revision: str | None = None,
    architecture: str | type[Model] | None = None,
    rules: Rules | None = None,
    progress: bool = True,
) -> Any:
    """Load a model, reading each device's slice of the weights straight from the files.

    Args:
        source: A name on the Hugging Face Hub, a folder, or a transformers model.
        mesh: Where the weights go. By default, on one device.
        dtype: "float32", "bfloat16", "float16", or "auto" for the checkpoint's own.
        revision: A branch, tag or commit on the hub.
        architecture: A class, or its name, to use in place of the config's `architectures`.
        rules: Which named axis goes on which mesh axis, if those aren't called "tp" and "dp".
        progress: Whether to show a progress bar on standard error.

    Returns:
        A model of the class that the config's `architectures` names.

    Raises:
        JaxModelsError: Listing every problem, if the checkpoint is broken or unsupported.
    """
    checkpoint = open_checkpoint(source, revision, architecture)
    return load_checkpoint(checkpoint, mesh=mesh, dtype=dtype, rules=rules, progress=progress)


def load_checkpoint(
    checkpoint: Checkpoint,
    *,
    mesh: Mesh | None,
    dtype: DTypeLike,
    rules: Rules | None = None,
    progress: bool = True,
) -> Any:
    chosen = None if isinstance(dtype, str) and dtype == "auto" else float_dtype(dtype)
    check_rules(mesh, Rules() if rules is None else rules)
    config, tensors = _matched(checkpoint)
    stored = commonest_dtype(tensors)
    if chosen is None and checkpoint.dtype not in (None, stored.name):
        chosen = float_dtype(str(checkpoint.dtype))  # the config decides, as in transformers
        if chosen != np.float32:
            _warn(f"{checkpoint.name} stores {stored} weights, but its config asks for {chosen}.")
    elif chosen is None and stored.name not in DTYPES:
        chosen = float_dtype("float32")

    placement = {"mesh": mesh, "rules": rules, "dtype": stored if chosen is None else chosen}
    model = replace(checkpoint, config=config).outline(**placement)
    with progress_bar("Loading weights", sum(t.nbytes for t in tensors.values()), progress) as bar:
        return fill(model, tensors, chosen, bar.update)


def _matched(checkpoint: Checkpoint) -> tuple[Config, dict[str, Tensor]]:
    """The tensors under the model's names, and the config that describes them."""
    name, config, weights = checkpoint.name, checkpoint.config, checkpoint.weights()
    names = checkpoint.model_class.checkpoint_names
    config = config.for_tensors([names.plain(n) for n in (*weights.tensors, *weights.lost)])
    outline = checkpoint.model_class(config, rngs=None)
    if config.tie_word_embeddings and head_differs_from_table(outline, weights):
        _warn(f"{name} ties its head to its token table, but they differ, so both are kept.")
        config = replace(config, tie_word_embeddings=False)
        outline = checkpoint.model_class(config, rngs=None)
    found = match(outline, weights)
    if problems := weights.problems + found.problems:
        unused = [f"{tensor} isn't used" for tensor in found.unused]
        raise checkpoint.refusal(problems + unused, found.advice)
    if found.unused:
        _warn(f"{name} holds tensors that the model doesn't use: {', '.join(found.unused)}")
    return config, found.tensors


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
