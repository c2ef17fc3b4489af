"""From a prompt, in any of its forms, to token ids and the images among them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.errors import JaxModelsError, is_int, require_utf8
from jaxmodels.images import image_digest, image_size, is_image
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.vision import (
    VisionLanguageModel,
    chats_with_images,
    expand_images,
    text_start,
)
from jaxmodels.text.chat import ChatEncoder, ChatPrompt
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.replies import require_readable_calls
from jaxmodels.text.tokenizing import opening_ids, with_opening

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages | Sequence[Any]  # the last: images and texts, in order

IMAGE = -2  # in place of an id, at each of an image's tokens
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif")


class PlacedImage(NamedTuple):
    source: Any  # as it was given: the pixels of many would fill the memory
    span: range  # of its ids in the prompt
    fingerprint: bytes  # what tells its tokens from another's, since their ids are all alike


class Encoded(NamedTuple):
    ids: list[int]
    images: list[PlacedImage]
    chat: ChatPrompt | None = None  # if the prompt is a conversation


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)


def as_list(prompts: Any) -> list[Any]:
    """Several prompts as they are, or a single one in a list."""
    dimensions = getattr(prompts, "ndim", None)
    if isinstance(prompts, str) or (is_image(prompts) and dimensions != 4):
        return [prompts]
    if isinstance(prompts, Mapping) or not hasattr(prompts, "__iter__"):
        raise JaxModelsError(
            f"Expected a prompt or a list of them, not a {type(prompts).__name__}."
        )
    items = prompts.tolist() if hasattr(prompts, "tolist") and dimensions != 4 else list(prompts)
    is_mixed = any(map(is_image, items)) and not any(map(_has_images, items))
    is_mixed &= not all(map(is_image, items))
    return [items] if is_conversation(items) or is_mixed or any(map(is_int, items)) else items


def encode(
    name: str, prompt: Prompt, tokenizer: Any, model: Any, chat_options: Mapping[str, Any]
) -> Encoded:
    config = model.config
    if is_conversation(prompt) and not _has_images(prompt):
        return _encode_chat(name, prompt, tokenizer, model, chat_options)
    if chat_options:
        raise JaxModelsError(
            f"{name} isn't a list of messages, so {' and '.join(chat_options)} can't apply to it."
        )
    tokens_per_image = config.tokens_per_image if isinstance(model, VisionLanguageModel) else 0
    in_parts = isinstance(prompt, list | tuple) and any(isinstance(p, str) for p in prompt)
    parts: Any = prompt if _has_images(prompt) or (tokens_per_image and in_parts) else [prompt]
    ids: list[int] = []
    images: list[PlacedImage] = []
    for part in parts:
        if tokens_per_image and isinstance(part, str) and _looks_like_an_image(part):
            raise JaxModelsError(
                f"{name} has the text {part!r}. For an image, pass Path(...) of a local file, or "
                "use `jaxmodels caption`."
            )
        if not is_image(part):
            ids += _token_ids(name, part, tokenizer, config.vocab_size, first=not ids)
        elif tokens_per_image:
            size = image_size(f"Image {len(images) + 1} of {name.lower()}", part)
            ids = ids or text_start(model, tokenizer)
            _place(model, part, model.image_ids(size, tokenizer), ids, images)
        else:
            raise JaxModelsError(
                f"{name} must be one text, list of token ids or list of messages: "
                "this model takes no images."
            )
    if not ids:
        raise JaxModelsError(f"{name} is empty. The model needs at least one token to continue.")
    if images and chats_with_images(model) and config.image_token_id in ids:
        raise JaxModelsError(
            f"{name} spells {model.image_placeholder}. Put the image itself in its place."
        )
    return Encoded(ids, images)


def text_ids(name: str, text: str, tokenizer: Any, *, first: bool = True) -> list[int]:
    """A text that is `first` in its prompt follows the tokenizer's opening, such as BOS."""
    _require_tokenizer(name, tokenizer)
    require_utf8(name, text)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return with_opening(ids, opening_ids(tokenizer)) if first else ids


def _encode_chat(
    name: str, messages: Any, tokenizer: Any, model: Any, options: Mapping[str, Any]
) -> Encoded:
    chat = _chat_prompt(name, messages, tokenizer, chats_with_images(model), **options)
    written = _token_ids(name, chat.ids, None, model.config.vocab_size, first=True)
    if not chat.conversation.images:
        return Encoded(written, [], chat)
    encoded, sources = Encoded([], [], chat), iter(chat.conversation.images)
    pieces = expand_images(model, tokenizer, written, chat.conversation.images)
    for id, piece in zip(written, pieces, strict=True):
        if id == model.config.image_token_id:
            _place(model, next(sources), piece, encoded.ids, encoded.images)
        else:
            encoded.ids.append(id)
    return encoded


def _place(
    model: Any, source: Any, own_ids: list[int], ids: list[int], images: list[PlacedImage]
) -> None:
    """Add an image to the end of a prompt's `ids` and `images`."""
    check_token_ids("An image's text", np.array(own_ids), model.config.vocab_size)
    settings = [model.side_files.get(name) for name in model.side_file_names]
    digest = hashlib.sha256(repr(settings).encode() + image_digest("An image", source))
    images.append(PlacedImage(source, range(len(ids), len(ids) + len(own_ids)), digest.digest()))
    ids += [IMAGE if id == model.config.image_token_id else id for id in own_ids]


def _has_images(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(map(is_image, prompt))


def _looks_like_an_image(text: str) -> bool:
    """A text is never opened as a file, since it may come from anyone. But this one is a slip."""
    is_one_name = " " not in text or os.path.isfile(text)  # noqa: PTH113  # this one never raises
    return text.lower().endswith(_IMAGE_SUFFIXES) and is_one_name


def _require_tokenizer(name: str, tokenizer: Any) -> None:
    if tokenizer is None:
        raise JaxModelsError(f"{name} is text, so the Generator needs a tokenizer.")


def _chat_prompt(
    name: str,
    messages: Any,
    tokenizer: Any,
    with_images: bool = False,
    tools: Any = None,
    chat_template_kwargs: Any = None,
    continue_final_message: bool | None = None,
) -> ChatPrompt:
    _require_tokenizer(name, tokenizer)
    conversation = Conversation.parse(
        messages, tools, chat_template_kwargs, with_images=with_images
    )
    prompt = ChatEncoder(tokenizer).prompt(conversation, continue_final_message)
    require_readable_calls(tokenizer, conversation)
    return prompt


def _token_ids(name: str, part: Any, tokenizer: Any, vocab_size: int, *, first: bool) -> list[int]:
    if is_conversation(part):
        ids = _chat_prompt(name, part, tokenizer).ids
    elif isinstance(part, str):
        ids = text_ids(name, part, tokenizer, first=first)
    else:
        ids = part.tolist() if hasattr(part, "tolist") else part
        ids = ids[0] if getattr(part, "shape", ())[:-1] == (1,) else ids  # a tokenizer's one row
        if not isinstance(ids, Sequence) or isinstance(ids, bytes) or not all(map(is_int, ids)):
            raise JaxModelsError(
                f"{name} must be one text, list of token ids or list of messages. "
                "For a model that takes images, it may be a list of those, texts and lists of ids."
            )
    check_token_ids(name, np.array(ids), vocab_size)
    return [int(id) for id in ids]
