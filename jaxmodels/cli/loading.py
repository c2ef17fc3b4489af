"""From a command's flags to its model and its tokenizer.

A command makes a `ModelLoader`, checks all that it can against `abstract_model` and `tokenizer`,
and only then calls `load`. So a mistake shows before any weights are downloaded.
"""

from argparse import Namespace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jaxmodels as jm
from jaxmodels.checkpoints.generation_config import generation_settings
from jaxmodels.checkpoints.tokenizer import has_tokenizer
from jaxmodels.cli.chat_template import read_chat_template, require_usable_template
from jaxmodels.cli.devices import start_devices
from jaxmodels.cli.output import say
from jaxmodels.cli.runtime import use_compilation_cache
from jaxmodels.errors import JaxModelsError, JsonObject, decode_json
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import require_language_head
from jaxmodels.models.magma.original import TOKENIZER
from jaxmodels.text.template import replace_chat_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ModelLoader:
    """Making one starts the devices."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._preprocessor_changes = json_flag(
            "--preprocessor", args.preprocessor, example='{"do_image_splitting": false}'
        )
        self._generation_changes = json_flag(
            "--generation-config", args.generation_config, example='{"num_beams": 1}'
        )
        use_compilation_cache()
        self._mesh = start_devices(args)
        self._rules = jm.Rules(residual="tp" if args.sequence_parallel else None)

    @cached_property
    def abstract_model(self) -> Model:
        return self.load_with(self._args.model, abstract=True)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        tokenizer = self._own_tokenizer()
        if self.chat_template is not None:
            replace_chat_template(tokenizer, self.chat_template)
            require_usable_template(tokenizer, f"--chat-template {self._args.chat_template}")
        return tokenizer

    @cached_property
    def chat_template(self) -> str | None:
        """The text of --chat-template."""
        path = self._args.chat_template
        return None if path is None else read_chat_template(path)

    def _own_tokenizer(self) -> "PreTrainedTokenizerBase":
        args = self._args
        if args.tokenizer is not None:
            return jm.load_tokenizer(args.tokenizer)
        if self._needs_magmas_tokenizer():
            try:
                return jm.load_tokenizer(TOKENIZER)
            except JaxModelsError as error:
                advice = "--tokenizer names another copy of the tokenizer."
                raise JaxModelsError(str(error), advice=advice) from None
        return jm.load_tokenizer(args.model, revision=args.revision)

    @cached_property
    def dtype(self) -> str:
        return choose_dtype(self._args, self.abstract_model)

    def load(self) -> Model:
        return self.load_with(self._args.model, dtype=self.dtype)

    def load_with(self, source: str, **options: Any) -> Model:
        """`jm.load`, with the flags applied. It takes that function's other options."""
        args = self._args
        options = {
            "mesh": self._mesh,
            "rules": self._rules,
            "revision": args.revision,
            "quantize": args.quantize,
            "serialize": args.serialize,
            "scan_layers": args.scan_layers,
            "check_config": not args.no_check_config,
            **options,
        }
        if args.config or args.lm_config or args.vision_dtype:
            magma_options = {"vision_dtype": args.vision_dtype, "lm_config": args.lm_config}
            model = jm.load_magma(source, args.config, **magma_options, **options)
        else:
            model = jm.load(source, **options)
        self._change_settings(model)
        return model

    def check_assistant(self) -> None:
        """Check the flags for a draft model, and its files."""
        source = self._args.assistant_model
        if source is None:
            if self._args.num_assistant_tokens is not None:
                raise JaxModelsError("--num-assistant-tokens needs an --assistant-model.")
            return
        require_language_head(jm.load(source, mesh=self._mesh, rules=self._rules, abstract=True))
        if not has_tokenizer(source, None):
            return
        vocabulary = self.tokenizer.get_vocab().items()
        in_common = vocabulary & jm.load_tokenizer(source).get_vocab().items()
        if len(in_common) < len(vocabulary) / 2:  # relatives differ in a few tokens
            raise JaxModelsError(
                f"{source} has another tokenizer, so its drafts would only cost time. "
                "Choose an --assistant-model from the same family as the model."
            )

    def load_assistant(self) -> "jm.CausalLM | None":
        source = self._args.assistant_model
        if source is None:
            return None
        return jm.load(source, mesh=self._mesh, rules=self._rules, dtype=self.dtype)

    def _needs_magmas_tokenizer(self) -> bool:
        """MAGMA's original checkpoint has no tokenizer, so the commands for it know which."""
        args = self._args
        if not args.takes_magma_flags or not isinstance(self.abstract_model, jm.Magma):
            return False
        return args.config is not None or not has_tokenizer(args.model, args.revision)

    def _change_settings(self, model: Model) -> None:
        if self._preprocessor_changes is not None:
            if not hasattr(model, "preprocessor_config"):
                raise JaxModelsError(
                    f"{self._args.model} has no image settings for --preprocessor to change."
                )
            model.preprocessor_config = {**model.preprocessor_config, **self._preprocessor_changes}
        if self._generation_changes is not None:
            settings = generation_settings(model.config, model.generation_config)
            model.generation_config = settings | self._generation_changes


def choose_dtype(args: Namespace, abstract_model: Model) -> str:
    """--dtype, or else the one that the devices run this model fastest in, safely."""
    if args.dtype is not None:
        return args.dtype
    replicas = args.dp * args.cp
    # A family may know better than a file, which someone may have converted to float16.
    trained_in = getattr(abstract_model.config, "trained_in", abstract_model.dtype.name)
    platform = platform_of(abstract_model.layout)
    dtype, reason = platform.fastest_dtype(abstract_model.num_parameters() * replicas, trained_in)
    say(f"Using {dtype}, since {reason}. Choose another with --dtype.")
    return dtype


def json_flag(flag: str, text: str | None, *, example: str) -> JsonObject | None:
    """The object that a flag spells, or None if it wasn't given."""
    if text is None:
        return None
    try:
        entries = decode_json(text)
    except ValueError:
        entries = None
    if not isinstance(entries, dict):
        raise JaxModelsError(f"{flag} takes JSON like '{example}', not {text!r:.60}.")
    return entries
