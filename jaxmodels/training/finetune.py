"""`jm.finetune`: from a model and rows of data to a trained model."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

import jax

from jaxmodels.checkpoints.saving import require_savable
from jaxmodels.data.rows import Rows, Source
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import Location, resolve
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.training.evaluation import explaining_memory, outline_and_loader
from jaxmodels.training.output import Output
from jaxmodels.training.run import Finetuned, Record, Run
from jaxmodels.training.settings import Settings
from jaxmodels.training.trainable import usual_kind


def finetune(
    model: Any,
    tokenizer: Any,
    rows: Source | Rows,
    *,
    eval_rows: Source | Rows | None = None,
    output: Location | None = None,
    base_model: Location | None = None,
    revision: str | None = None,
    merge: bool = False,
    callback: Callable[[Record], object] | None = None,
    progress: bool = True,
    **options: Any,
) -> Finetuned:
    """Train a copy of `model`, and return it with the metrics of each step and evaluation.

    Args:
        model: With the head that the data needs, and with LoRA or adapters if those are to train.
            Or a function that loads one, such as `functools.partial(jm.load, name)`. It is called
            with `abstract=True` first, so that bad rows are refused before weights are fetched.
        tokenizer: From `jm.load_tokenizer`.
        rows: Dicts such as {"text": ...}, {"prompt": ..., "completion": ...}, {"messages": ...},
            {"text": ..., "label": ...} or {"image": ..., "caption": ...}, in any iterable, such as
            a `datasets.Dataset`. Or the path of a JSON, CSV, Parquet or text file, or several.
        eval_rows: To evaluate on. By default, `eval_fraction` of `rows` is held out: 5%, up to 500.
        output: A folder for the metrics, the training state and the result. If it holds an
            unfinished run, that is resumed.
        base_model: For LoRA, the name that the saved adapter gives for its base.
        revision: Of `base_model` on the hub, if it isn't the newest.
        merge: Save LoRA merged into a whole model, and not as an adapter.
        callback: Called with each new record of metrics, as `wandb.log` can be. On several hosts,
            only the first calls it.
        progress: Whether to show progress on standard error.
        options: `train` ("all", "lora" or "adapters"; by default what the model has);
            `dtype`, `rematerialize`, `seed` and `loss` as in `jm.TrainState.create`;
            `dpo_beta` (0.1), for rows with `chosen` and `rejected`, which train by DPO;
            `epochs` (1) or `steps`; `batch_size` (8) and `accumulate` (1); `max_length`, to cut
            rows; `packing`, to fill each row of `max_length` (1024) tokens with whole examples;
            `eval_every` (each epoch) and `save_every` (100); and an `optimizer`, or for AdamW
            `learning_rate`, `encoder_learning_rate` (for images), `warmup` (0.05 of the steps, or
            a number of them), `schedule` ("cosine", "linear", "constant"), `weight_decay` (0) and
            `clip` (1, and 0 for none).

    Raises:
        JaxModelsError: Before training, naming bad rows. Or when the loss stops being finite.
        KeyboardInterrupt: After Ctrl-C, SIGTERM or SIGHUP, once the state has been saved.
    """
    if callback is not None and not callable(callback):
        raise JaxModelsError(f"callback must be a function of one record, not {callback!r:.60}.")
    if base_model is not None:
        resolve(base_model)  # so that a scheme which nothing serves is refused now
    outline, load = outline_and_loader(model)
    settings = Settings.of(options, usual_kind(outline))
    if merge and (output is None or settings.train != "lora"):
        raise JaxModelsError("merge is about how LoRA is saved, so it needs LoRA and an output.")
    if merge:
        require_unquantized(outline, "merged", "Leave out merge, or quantize.")
    if output is not None and (merge or settings.train != "lora"):
        require_savable(outline)
    rows, held = Rows.of(rows), None if eval_rows is None else Rows.of(eval_rows, "Evaluation row")
    with (
        jax.set_mesh(None),
        nullcontext() if output is None else closing(Output(output, outline.mesh)) as folder,
        explaining_memory("Take each batch in parts with --accumulate, or lower --batch-size"),
    ):
        run = Run(outline, tokenizer, rows, held, settings, folder, callback, progress)
        # In one expression, so that weights loaded here are freed once the state has its copy.
        state = run.start(load())
        return run.finish(state, {"base_model": base_model, "revision": revision}, merge=merge)
