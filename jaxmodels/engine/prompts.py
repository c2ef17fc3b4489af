"""From a prompt, in any of its forms, to token ids and the images among them.

`as_list` tells one prompt from several, and `tokenize_prompt` converts one. Their `name` argument
is what an error calls the prompt.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxmodels.engine.options import OptionValues, TooLong
from jaxmodels.engine.prefix_pool import Token
from jaxmodels.errors import JaxModelsError, Json, is_int, require_utf8
from jaxmodels.images import ImageSource, image_digest, image_size, is_image
from jaxmodels.layers.rotary import has_sections
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.patches import PatchLanguageModel
from jaxmodels.modeling.speech import SpeechModel
from jaxmodels.modeling.vision import (
    VisionLanguageModel,
    chats_with_images,
    expand_images,
    ids_around_image,
    text_start,
    with_image_margins,
)
from jaxmodels.text.chat import ChatEncoder, ChatPrompt
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.replies.parsing import require_readable_calls
from jaxmodels.text.tokenizing import opening_ids, with_opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Json]]
Text = str | Sequence[int] | Messages
Prompt = Text | ImageSource | Sequence[Text | ImageSource]
Unchecked = Any  # what a caller has passed for a prompt, such as any library's array

IMAGE = -2  # in place of an id, at each of an image's tokens
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif")


class PlacedImage(NamedTuple):
    source: ImageSource  # as it was given: the pixels of many would fill the memory
    span: range  # of its ids in the prompt
    digest: bytes  # of its pixels when the prompt was given, since the caller may change `source`
    fingerprint: bytes  # what tells its tokens from another's, since their ids are all alike
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, if positions follow those
    bidirectional_runs: tuple[range, ...] = ()  # of its tokens, which are computed in one step


class EncoderInput(NamedTuple):
    """The source of an encoder-decoder's request."""

    array: np.ndarray  # a text's ids, or a sound's features
    length: int  # how many tokens the encoder makes of it
    digest: bytes

    @classmethod
    def of(cls, array: np.ndarray, length: int) -> "EncoderInput":
        return cls(array, length, hashlib.sha256(array.tobytes()).digest())


class TokenizedPrompt(NamedTuple):
    ids: list[int]
    images: list[PlacedImage]
    chat: ChatPrompt | None = None  # if the prompt is a conversation
    source: EncoderInput | None = None  # for an encoder-decoder. `ids` are then the decoder's

    @property
    def given_length(self) -> int:
        """Of what a user gave as the prompt, which for an encoder-decoder is the source."""
        return self.source_length or len(self.ids)

    @property
    def source_length(self) -> int:
        return 0 if self.source is None else self.source.length

    @property
    def bidirectional_runs(self) -> list[range]:
        """The positions of each run of tokens that sees itself both ways."""
        return [run for image in self.images for run in image.bidirectional_runs]

    def last_cut(self, length: int) -> int:
        """The longest prefix of up to `length` tokens that doesn't end within such a run."""
        return next((run.start for run in self.bidirectional_runs if length in run), length)

    def cache_tokens(self) -> list[Token]:
        """As the prefix cache compares it: with each image's fingerprint in place of IMAGE."""
        tokens: list[Token] = list(self.ids)
        for image in self.images:
            for position in image.span:
                if self.ids[position] == IMAGE:
                    tokens[position] = image.fingerprint
        return tokens


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def as_list(prompts: Unchecked) -> list[Prompt]:
    """Several prompts as they are, or a single one in a list."""
    is_batch_of_images = getattr(prompts, "ndim", None) == 4
    if is_batch_of_images:
        return list(prompts)
    if isinstance(prompts, str) or is_image(prompts):
        return [prompts]
    if isinstance(prompts, Mapping) or not hasattr(prompts, "__iter__"):
        raise JaxModelsError(
            f"Expected a prompt or a list of them, not a {type(prompts).__name__}."
        )
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one_prompt = is_conversation(items) or any(map(is_int, items)) or _mixes_images_in(items)
    return [items] if is_one_prompt else items


def tokenize_prompt(
    name: str,
    prompt: Unchecked,
    tokenizer: "PreTrainedTokenizerBase | None",
    model: CausalLM,
    chat_options: OptionValues,
) -> TokenizedPrompt:
    if is_conversation(prompt) and not _has_images(prompt):
        return _tokenize_chat(name, prompt, tokenizer, model, chat_options)
    if chat_options:
        raise JaxModelsError(
            f"{name} isn't a list of messages, so {' and '.join(chat_options)} can't apply to it."
        )
    if isinstance(model, VisionLanguageModel):
        tokenized = _tokenize_with_images(name, prompt, tokenizer, model)
    elif is_image(prompt) or _has_images(prompt):
        raise JaxModelsError(
            f"{name} must be one text, list of token ids or list of messages: "
            "this model takes no images."
        )
    else:
        tokenized = TokenizedPrompt(_token_ids(name, prompt, tokenizer, model, first=True), [])
    if not tokenized.ids:
        raise JaxModelsError(f"{name} is empty. The model needs at least one token to continue.")
    return tokenized


def tokenize_source(
    name: str, prompt: Unchecked, tokenizer: "PreTrainedTokenizerBase | None", model: Seq2SeqLM
) -> EncoderInput:
    """An encoder reads a whole text, so this one also gets the tokenizer's closing EOS."""
    if isinstance(prompt, EncoderInput):
        return prompt
    if isinstance(model, SpeechModel):
        raise JaxModelsError(
            f"A {type(model).__name__} takes sound, not prompts. Use jm.transcribe, or the "
            "command or the route that transcribes."
        )
    if is_conversation(prompt) or is_image(prompt) or _has_images(prompt):
        raise JaxModelsError(f"{name} must be a text or a list of token ids, for this model.")
    if isinstance(prompt, str):
        require_utf8(name, prompt)
        prompt = _require_tokenizer(name, tokenizer).encode(prompt, verbose=False)
    ids = _token_ids(name, prompt, tokenizer, model, first=True)
    if not ids:
        raise JaxModelsError(f"{name} is empty. The encoder needs at least one token.")
    if len(ids) > (limit := model.config.max_source_length):
        raise TooLong(f"{name} has {len(ids)} tokens, and the encoder reads {limit}. Shorten it.")
    return EncoderInput.of(np.array(ids, np.int32), len(ids))


def text_ids(
    name: str, text: str, tokenizer: "PreTrainedTokenizerBase | None", *, first: bool = True
) -> list[int]:
    """A text that is `first` in its prompt follows the tokenizer's opening, such as BOS."""
    tokenizer = _require_tokenizer(name, tokenizer)
    require_utf8(name, text)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return with_opening(ids, opening_ids(tokenizer)) if first else ids


def _tokenize_chat(
    name: str,
    messages: Messages,
    tokenizer: "PreTrainedTokenizerBase | None",
    model: CausalLM,
    options: OptionValues,
) -> TokenizedPrompt:
    tokenizer = _require_tokenizer(name, tokenizer)
    chat = _chat_prompt(messages, tokenizer, model, options, with_images=chats_with_images(model))
    ids = _checked_ids(name, chat.ids, model)
    images = chat.conversation.images
    if not images:
        return TokenizedPrompt(ids, [], chat)

    assert isinstance(model, VisionLanguageModel)
    tokenized, sources = TokenizedPrompt([], [], chat), iter(images)
    for id, expansion in zip(ids, expand_images(model, tokenizer, ids, images), strict=True):
        if id == model.config.image_token_id:
            _append_image(tokenized, model, next(sources), expansion)
        else:
            tokenized.ids.append(id)
    return tokenized


def _tokenize_with_images(
    name: str,
    prompt: Unchecked,
    tokenizer: "PreTrainedTokenizerBase | None",
    model: VisionLanguageModel,
) -> TokenizedPrompt:
    """For a prompt that may be a list of images, texts and lists of ids."""
    has_texts = isinstance(prompt, list | tuple) and any(isinstance(item, str) for item in prompt)
    items = prompt if has_texts or _has_images(prompt) else [prompt]
    tokenized = TokenizedPrompt([], [])
    ids_in_texts: set[int] = set()
    for item in items:
        is_first = not tokenized.ids
        if is_image(item):
            size = image_size(f"Image {len(tokenized.images) + 1} of {name.lower()}", item)
            if is_first:
                tokenized.ids.extend(text_start(model, tokenizer))
            before, after = ids_around_image(model, tokenizer, item)
            image_ids = [*before, *model.image_ids(size, tokenizer), *after]
            _append_image(tokenized, model, item, image_ids)
        elif isinstance(item, str) and _looks_like_an_image(item):
            raise JaxModelsError(
                f"{name} has the text {item!r}. For an image, pass Path(...) of a local file, or "
                "use `jaxmodels caption`."
            )
        else:
            ids = _token_ids(name, item, tokenizer, model, first=is_first)
            tokenized.ids.extend(ids)
            ids_in_texts.update(ids)

    for id, medium in model.other_media_ids.items():
        if id in ids_in_texts:
            raise JaxModelsError(
                f"{name} has the token that marks {medium} (id {id}), which isn't supported. "
                "Remove it."
            )
    spells_placeholder = chats_with_images(model) and model.placeholder_ids & ids_in_texts
    if tokenized.images and spells_placeholder:
        raise JaxModelsError(
            f"{name} spells {model.image_placeholder}. Put the image itself in its place."
        )
    return tokenized


def _append_image(
    prompt: TokenizedPrompt, model: VisionLanguageModel, source: ImageSource, image_ids: list[int]
) -> None:
    check_token_ids("An image's text", np.array(image_ids), model.config.vocab_size)
    settings = [model.side_files.get(name) for name in model.side_file_names]
    digest = image_digest("An image", source)
    fingerprint = hashlib.sha256(repr(settings).encode() + digest).digest()
    span = range(len(prompt.ids), len(prompt.ids) + len(image_ids))
    grid = None
    if isinstance(model, PatchLanguageModel) and has_sections(model.model.rotary):
        grid = model.token_grid(image_size("An image", source))
    prompt.ids.extend(IMAGE if id == model.config.image_token_id else id for id in image_ids)
    runs = _runs_of_image_tokens(prompt.ids, span) if model.bidirectional_span else ()
    prompt.images.append(PlacedImage(source, span, digest, fingerprint, grid, runs))


def _runs_of_image_tokens(ids: list[int], span: range) -> tuple[range, ...]:
    groups = groupby(span, key=lambda position: ids[position] == IMAGE)
    runs = [list(positions) for is_image_token, positions in groups if is_image_token]
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def _token_ids(
    name: str,
    text: Unchecked,
    tokenizer: "PreTrainedTokenizerBase | None",
    model: CausalLM,
    *,
    first: bool,
) -> list[int]:
    """Of a text, a conversation without images, or a list or an array of ids."""
    if isinstance(text, str):
        return _checked_ids(name, text_ids(name, text, tokenizer, first=first), model)
    if is_conversation(text):
        chat = _chat_prompt(text, _require_tokenizer(name, tokenizer), model, {}, with_images=False)
        return _checked_ids(name, chat.ids, model)

    ids = text.tolist() if hasattr(text, "tolist") else text
    is_one_row = getattr(text, "shape", ())[:-1] == (1,)  # as a tokenizer returns
    if is_one_row:
        ids = ids[0]
    if not isinstance(ids, Sequence) or isinstance(ids, bytes) or not all(map(is_int, ids)):
        raise JaxModelsError(
            f"{name} must be one text, list of token ids or list of messages. "
            "For a model that takes images, it may be a list of those, texts and lists of ids."
        )
    return _checked_ids(name, ids, model)


def _checked_ids(name: str, ids: Sequence[int], model: CausalLM) -> list[int]:
    check_token_ids(name, np.array(ids), model.config.vocab_size)
    return [int(id) for id in ids]


def _chat_prompt(
    messages: Messages,
    tokenizer: "PreTrainedTokenizerBase",
    model: CausalLM,
    options: OptionValues,
    *,
    with_images: bool,
) -> ChatPrompt:
    conversation = Conversation.parse(
        messages, options.get("tools"), options.get("chat_template_kwargs"), with_images=with_images
    )
    conversation = with_image_margins(model, tokenizer, conversation)
    prompt = ChatEncoder(tokenizer).prompt(
        conversation,
        options.get("continue_final_message"),
        reasoning_effort=options.get("reasoning_effort"),
    )
    require_readable_calls(tokenizer, prompt)
    return prompt


def _has_images(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(map(is_image, prompt))


def _mixes_images_in(items: list[object]) -> bool:
    """Whether these are the images and texts of one prompt, and not each a prompt."""
    are_images = [is_image(item) for item in items]
    return any(are_images) and not all(are_images) and not any(map(_has_images, items))


def _looks_like_an_image(text: str) -> bool:
    """A text is never opened as a file, since it may come from anyone. But this one is a slip."""
    is_one_name = " " not in text or os.path.isfile(text)  # noqa: PTH113  # this one never raises
    return text.lower().endswith(_IMAGE_SUFFIXES) and is_one_name


def _require_tokenizer(
    name: str, tokenizer: "PreTrainedTokenizerBase | None"
) -> "PreTrainedTokenizerBase":
    if tokenizer is None:
        raise JaxModelsError(f"{name} is text, so the Generator needs a tokenizer.")
    return tokenizer
