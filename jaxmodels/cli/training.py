"""The command `finetune`."""

import json
from argparse import Namespace
from functools import partial
from itertools import chain, islice
from typing import Any

import jaxmodels as jm
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.cli.loading import Loader, choose_dtype
from jaxmodels.cli.runtime import hide_noise_of_failed_saves, say
from jaxmodels.cli.training_data import given_rows, loader_and_tokenizer, usual_form
from jaxmodels.data.dataset import encode_rows
from jaxmodels.data.preview import MARKS, preview
from jaxmodels.data.row_formats import NamedRows, labels_in
from jaxmodels.data.rows import Rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.registry import registered
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.training.settings import OPTIONS, Settings
from jaxmodels.training.trainable import usual_kind

_PREVIEWED_ROWS = 5


def finetune(args: Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    Settings.of(options | {"dtype": None}, "all")
    if args.output is None and not args.preview:
        raise JaxModelsError("Say where the result goes, with --output DIR.")
    rows = given_rows(args, [args.data, *args.more_data])
    eval_rows = args.eval_data and given_rows(args, args.eval_data)
    load, tokenizer, adapter = _suited_to(args, rows, eval_rows)
    outline = load(abstract=True)
    kind = args.train or usual_kind(outline)
    _check_flags(args, kind, adapter)
    if args.preview:
        _preview(args, outline, tokenizer, rows)
        return
    dtype = _compute_dtype(args, outline)
    load = partial(
        load,
        dtype="float32" if kind == "all" or args.merge else dtype,  # or changes are rounded away
        seed=args.seed or 0,
    )
    options |= {"train": kind, "dtype": dtype}
    base_model, revision = (
        (args.model, args.revision) if adapter is None else adapter.folder.base_name()
    )
    hide_noise_of_failed_saves()
    _, metrics = jm.finetune(
        partial(_with_new_lora, args, load) if kind == "lora" and adapter is None else load,
        tokenizer,
        rows,
        eval_rows=eval_rows,
        output=args.output,
        base_model=base_model,
        revision=revision,
        merge=args.merge,
        **options,
    )
    last = {name: value for record in metrics for name, value in record.items()}
    print(json.dumps(last | {"output": args.output}) if args.json else f"Saved to {args.output}")


def _preview(args: Namespace, outline: Any, tokenizer: Any, rows: Rows) -> None:
    first = list(islice(rows, _PREVIEWED_ROWS))
    tokens = encode_rows(outline, tokenizer, first, args.max_length)
    say(f"The first rows, with what is learned between {' and '.join(MARKS)}. Nothing is trained.")
    for row, (name, _) in enumerate(first):
        for example in tokens[row]:
            for title, text in preview(example, outline, tokenizer):
                entries = {"row": name, "title": title, "text": text}
                print(json.dumps(entries) if args.json else f"{name}: {title}\n{text}")


def _compute_dtype(args: Namespace, outline: Any) -> str:
    dtype = choose_dtype(args, outline)
    dtype = outline.dtype.name if dtype == "auto" else dtype
    if dtype == "float16" and args.dtype != "float16":
        say("Training in float32, since float16 loses small gradients.")
        return "float32"
    return dtype


def _with_new_lora(args: Namespace, load: Loader, *, abstract: bool) -> Any:
    flags = {
        "rank": args.lora_rank,
        "alpha": args.lora_alpha,
        "dropout": args.lora_dropout,
        "targets": args.lora_target,
        "seed": args.seed,
    }
    return jm.add_lora(load(abstract=abstract), **{k: v for k, v in flags.items() if v is not None})


def _suited_to(
    args: Namespace, rows: Rows, eval_rows: Rows | None
) -> tuple[Loader, Any, Adapter | None]:
    """A loader of the model that the data needs, its tokenizer, and its adapter if it is one."""
    form = usual_form(rows)
    load, tokenizer = loader_and_tokenizer(args, form)
    outline, adapter = load(abstract=True), None
    if lora_layers(outline):
        adapter = open_checkpoint(args.model, args.revision).lora
    if args.adapter:
        stored = getattr(outline.config, "adapter_config", None) or {}
        load = partial(
            load, adapters={**stored, **dict(map(_adapter, args.adapter))}, fresh="adapters"
        )
    elif not predicts_next_token(outline):
        load = partial(
            load, **_head_for(args, outline, form, chain(rows, eval_rows or ()), adapter)
        )
    return load, tokenizer, adapter


def _head_for(
    args: Namespace, outline: Any, form: str | None, rows: NamedRows, adapter: Adapter | None
) -> dict[str, Any]:
    """The arguments of `jm.load` that give a model the head for rows of this form."""
    classes = registered()[outline.config.model_type].values()
    able = [cls for cls in (type(outline), *classes) if cls.task and form in cls.task.row_forms]
    if not able:
        return {}
    if form == "text" and args.train == "lora" and not hasattr(outline, "head"):
        raise JaxModelsError(
            f"{args.model} has no masked-token head, and LoRA wouldn't train one. Use --train all."
        )
    arguments = {"architecture": able[0], "fresh": "head"}
    known = outline.config.labels if able[0] is type(outline) else ()
    if form not in ("label", "tags") or (labels := labels_in(rows, known)) == known:
        return arguments
    if adapter is not None and adapter.head_paths(outline):
        raise JaxModelsError(f"{args.model} has a head for other labels. Start from its base.")
    wanted = "a number" if len(labels) == 1 else ", ".join(labels)
    say(f"Training a new head, for {wanted:.200}.")
    return arguments | {"labels": labels}


def _adapter(text: str) -> tuple[str, dict[str, Any]]:
    site, *rest = text.split(":")
    if len(rest) > 2:
        raise JaxModelsError(
            f"--adapter takes SITE[:TYPE[:FACTOR]], like mlp:parallel:4, not {text}."
        )
    values = [int(each) if each.isdecimal() else each for each in rest]
    return site, dict(zip(("adapter_type", "downsample_factor"), values, strict=False))


def _check_flags(args: Namespace, kind: str, adapter: Adapter | None) -> None:
    shaping = [
        n
        for n in ("lora_rank", "lora_alpha", "lora_dropout", "lora_target")
        if getattr(args, n) is not None
    ]
    flags = [f"--{name.replace('_', '-')}" for name in shaping]
    if kind != "lora" and (flags or args.merge):
        raise JaxModelsError(f"{[*flags, '--merge'][0]} needs --train lora.")
    if flags and adapter is not None:
        raise JaxModelsError(
            f"{args.model} is a LoRA adapter already, so {flags[0]} can't change it."
        )
    if args.quantize and (kind != "lora" or args.merge):
        raise JaxModelsError(
            "A quantized model trains only with --train lora, and without --merge."
        )
    if args.adapter and kind == "lora":
        raise JaxModelsError(
            "--adapter makes new weights, which --train lora would leave untrained."
        )
