"""The commands `finetune` and `evaluate`."""

from argparse import Namespace
from functools import partial

import jaxmodels as jm
from jaxmodels.cli.loading import ModelLoader, json_flag
from jaxmodels.cli.output import print_result, say
from jaxmodels.cli.runtime import hide_noise_of_failed_saves
from jaxmodels.cli.user_code import user_function
from jaxmodels.data.preview import MARKS
from jaxmodels.data.rows import Rows
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.training.settings import OPTIONS


def finetune(args: Namespace) -> None:
    if args.output is None and not args.preview:
        raise JaxModelsError("Say where the result goes, with --output DIR.")
    if args.reward and (args.preview or args.reward_model):
        other = "--preview" if args.preview else "--reward-model"
        raise JaxModelsError(f"With --reward the model writes its own answers. Leave out {other}.")
    rows = _given_rows(args, [args.data, *args.more_data])
    if args.reward_model and rows.usual_format() != "preference":
        raise JaxModelsError("--reward-model needs rows with chosen and rejected.")
    eval_rows = _given_rows(args, args.eval_data) if args.eval_data else None
    loader = ModelLoader(args)
    if args.preview:
        _preview(args, loader, rows)
        return

    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    if args.dtype == "auto":  # which is the loaded model's, as when the option is left out
        del options["dtype"]
    options["rewards"] = [user_function("--reward", place) for place in args.reward] or None
    options["tools"] = [user_function("--tool", place) for place in args.tool] or None
    options["chat_template_kwargs"] = json_flag(
        "--chat-template-kwargs", args.chat_template_kwargs, example='{"enable_thinking": false}'
    )
    hide_noise_of_failed_saves()
    _, metrics = jm.finetune(
        args.model,
        loader.tokenizer,
        rows,
        load=partial(loader.load_with, dtype=loader.dtype, **_head_options(args, loader)),
        revision=args.revision,
        eval_rows=eval_rows,
        output=args.output,
        lora=_lora_options(args),
        adapters=dict(map(_parse_adapter, args.adapter)) if args.adapter else None,
        merge=args.merge,
        **options,
    )
    latest_metrics = {name: value for record in metrics for name, value in record.items()}
    print_result(args, latest_metrics | {"output": args.output}, f"Saved to {args.output}")


def evaluate(args: Namespace) -> None:
    rows = _given_rows(args, [args.data, *args.more_data])
    loader = ModelLoader(args)
    metrics = jm.evaluate(
        partial(loader.load_with, args.model, dtype=loader.dtype),
        loader.tokenizer,
        rows,
        batch_size=args.batch_size,
        max_length=args.max_length,
        packing=args.packing,
    )
    print_result(args, metrics, "\t".join(f"{name} {value:.4f}" for name, value in metrics.items()))


def _preview(args: Namespace, loader: ModelLoader, rows: Rows) -> None:
    load = partial(loader.load_with, **_head_options(args, loader))
    previews = jm.preview_rows(
        args.model, loader.tokenizer, rows, load=load, max_length=args.max_length
    )
    say(f"The first rows, with what is learned between {' and '.join(MARKS)}. Nothing is trained.")
    for preview in previews:
        print_result(args, preview._asdict(), f"{preview.row}: {preview.title}\n{preview.text}")


def _head_options(args: Namespace, loader: ModelLoader) -> JsonObject:
    """For `jm.load`. Without --reward-model, a language model learns preferences by DPO."""
    if not args.reward_model or not predicts_next_token(loader.abstract_model):
        return {}
    return {"architecture": "ForSequenceClassification", "labels": ["reward"], "fresh": "head"}


def _given_rows(args: Namespace, paths: list[str]) -> Rows:
    columns = {}
    for flag in args.column:
        key, _, column = flag.partition("=")
        if not column:
            raise JaxModelsError(f"--column takes KEY=NAME, as in text=review, not {flag!r}.")
        columns[key] = column
    return Rows(paths, format=args.format, columns=columns, dropped=args.drop_column)


def _lora_options(args: Namespace) -> JsonObject | None:
    """The options of `jm.add_lora` that flags set, or None if none does."""
    flags = {
        "rank": args.lora_rank,
        "alpha": args.lora_alpha,
        "dropout": args.lora_dropout,
        "targets": args.lora_target,
    }
    return {name: value for name, value in flags.items() if value is not None} or None


def _parse_adapter(flag: str) -> tuple[str, JsonObject]:
    """The site of a bottleneck adapter, and its entry in the config."""
    site, *settings = flag.split(":")
    if len(settings) > 2:
        raise JaxModelsError(
            f"--adapter takes SITE[:TYPE[:FACTOR]], like mlp:parallel:4, not {flag}."
        )
    values = [int(setting) if setting.isdecimal() else setting for setting in settings]
    return site, dict(zip(("adapter_type", "downsample_factor"), values, strict=False))
