"""`jm.finetune`: from a model and rows of data to a trained model. `Run` has the loop."""

from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax

from jaxmodels.checkpoints.saving import require_savable
from jaxmodels.data.rows import Rows, Source
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.locations.paths import Location, resolve
from jaxmodels.modeling.base import Model
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.training.model_source import (
    BaseName,
    Loader,
    ModelOrName,
    NamedModel,
    is_name,
    refuse_options_for_names,
    source_of,
)
from jaxmodels.training.output import OutputFolder
from jaxmodels.training.reporting import Record, Reporter, explaining_memory
from jaxmodels.training.requirements import OptionValue
from jaxmodels.training.run import Run
from jaxmodels.training.settings import Settings
from jaxmodels.training.trainable import default_kind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Finetuned(NamedTuple):
    """The trained model, and a record for each step and each evaluation."""

    model: Model
    metrics: list[Record]


def finetune(
    model: ModelOrName,
    tokenizer: "PreTrainedTokenizerBase",
    rows: Source | Rows,
    *,
    eval_rows: Source | Rows | None = None,
    output: Location | None = None,
    base_model: Location | None = None,
    revision: str | None = None,
    merge: bool = False,
    load: Loader | None = None,
    lora: Mapping[str, Json] | None = None,
    adapters: Mapping[str, Json] | None = None,
    callback: Callable[[Record], object] | None = None,
    progress: bool = True,
    **options: OptionValue,
) -> Finetuned:
    """Train a copy of `model`, and return it with the metrics of each step and evaluation.

    Args:
        model: A hub name or a folder, which is loaded with the head that the rows need, and with
            new LoRA weights for `train="lora"`. Or a model that has its head, and its LoRA or
            adapters if those are to train. Or a function that loads such a model, which is called
            with `abstract=True` first, so that bad rows are refused before weights are fetched.
        tokenizer: From `jm.load_tokenizer`.
        rows: Dicts such as {"text": ...}, {"prompt": ..., "completion": ...}, {"messages": ...},
            {"text": ..., "label": ...}, {"anchor": ..., "positive": ...} or
            {"image": ..., "caption": ...}, in any iterable, such as a `datasets.Dataset`. Or the
            path of a JSON, CSV, Parquet or text file, or several.
        eval_rows: To evaluate on. By default, `eval_fraction` of `rows` is held out: 5%, up to 500.
        output: A folder for the metrics, the training state and the result. If it holds an
            unfinished run, that is resumed.
        base_model: For LoRA, the name that the saved adapter gives for its base. If `model` is a
            name, that is the default.
        revision: Of the name in `model` or `base_model`, if it isn't the newest on the hub.
        merge: Save LoRA merged into a whole model, and not as an adapter.
        load: If `model` is a name, what loads it, such as `functools.partial(jm.load, mesh=mesh)`.
        lora: If `model` is a name, options for `jm.add_lora`, such as `{"rank": 16}`.
        adapters: If `model` is a name, new adapters to train, as `jm.load` takes them.
        callback: Called with each new record of metrics, as `wandb.log` can be. On several hosts,
            only the first calls it.
        progress: Whether to show progress on standard error.
        options: `train` ("all", "lora" or "adapters"; by default what the model has);
            `dtype`, `rematerialize`, `seed` and `loss` as in `jm.TrainState.create`;
            `dpo_beta` (0.1), for rows with `chosen` and `rejected`, which train by DPO, or on a
            sequence classifier `center_rewards_coefficient` (0); `scale` (20), for an embedder;
            `rewards`, a list of functions, to train on prompts by GRPO, with `num_generations` (8),
            `max_new_tokens` (512), `tools` and other options of trl's `GRPOConfig`;
            `epochs` (1) or `steps`; `batch_size` (8) and `accumulate` (1); `max_length`, to cut
            rows; `packing`, to fill each row of `max_length` (1024) tokens with whole examples;
            `eval_every` (each epoch) and `save_every` (100); and an `optimizer`, or for AdamW
            `learning_rate`, `encoder_learning_rate` (for images), `warmup` (0.05 of the steps, or
            a number of them), `schedule` ("cosine", "linear", "constant"), `weight_decay` (0) and
            `clip` (1, and 0 for none).

    Raises:
        JaxModelsError: Before training, naming bad rows. Or when the loss stops being finite,
            or a reward fails.
        KeyboardInterrupt: After Ctrl-C, SIGTERM or SIGHUP, once the state has been saved.
    """
    reporter = Reporter(progress, callback)
    settings = Settings.of(options)
    train = options.get("train")  # None if it wasn't given: the default depends on the model
    rows = Rows.of(rows)
    if eval_rows is not None:
        eval_rows = Rows.of(eval_rows, "Evaluation row")
    if "rewards" in settings.objective_options:
        for each in filter(None, (rows, eval_rows)):
            each.keep_answers_apart()
    if base_model is not None:
        resolve(base_model)  # so that a scheme which nothing serves is refused now

    # Settle which model trains, and which of its weights. Until `source.load()`, it is abstract.
    base_name = BaseName(base_model, revision)
    if is_name(model):
        named = NamedModel.open(model, revision, load, reporter)
        if adapters:
            named = named.with_new_adapters(adapters, train)
        else:
            named = named.with_head_for(rows, eval_rows, train)
        source, settings = named.for_training(settings, train, lora or {}, merge=merge)
        if base_model is None:
            base_name = named.base_name
    else:
        refuse_options_for_names(load=load, lora=lora, adapters=adapters)
        source = source_of(model)
        for each in filter(None, (rows, eval_rows)):
            each.prepare_for(source.abstract)
        settings = replace(settings, train=train or default_kind(source.abstract))
    _check_saving(source.abstract, settings.train, output, merge=merge)

    folder = None if output is None else OutputFolder(output, source.abstract.mesh)
    with (
        nullcontext() if folder is None else closing(folder),
        jax.set_mesh(None),  # the caller's ambient mesh might clash with the model's
        exact_activations(),  # so that a sampler or a reference agrees with the trainer
        explaining_memory("Take each batch in parts with --accumulate, or lower --batch-size"),
    ):
        run = Run(source.abstract, tokenizer, rows, eval_rows, settings, folder, reporter)
        # No variable holds the loaded model, so its weights are freed once the state has its copy.
        state = run.initial_state(source.load())
        trained = run.trained_model(run.train(state))
        if folder is not None:
            if settings.train == "lora" and not merge:
                folder.save_adapter(trained, tokenizer, base_name)
            else:
                folder.save_whole_model(trained, tokenizer)
    return Finetuned(trained, run.records)


def _check_saving(model: Model, train: str, output: Location | None, *, merge: bool) -> None:
    """Refuse now a result that couldn't be saved."""
    if merge:
        if output is None or train != "lora":
            raise JaxModelsError(
                'merge is about how LoRA is saved, so it needs an output, and train="lora" '
                "(--merge needs --train lora)."
            )
        require_unquantized(model, "merged", "Leave out merge, or quantize.")
    if output is not None and (merge or train != "lora"):
        require_savable(model)
