"""The parser for a prompt's reply, and `jm.parse_reply`, which runs one over all of its tokens."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from jaxmodels.errors import JaxModelsError, Json, is_int
from jaxmodels.text.chat import ChatEncoder, ChatPrompt
from jaxmodels.text.conversation import Conversation, Message, function_of
from jaxmodels.text.decoding import IncrementalDecoder
from jaxmodels.text.replies.calls import NAME
from jaxmodels.text.replies.pieces import ReplyParser
from jaxmodels.text.replies.reading import FormatParser
from jaxmodels.text.replies.templated import TemplateParser, response_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONTEXT_TOKENS = 8  # of a prompt that a text goes on from, behind which that is decoded


def parse_reply(
    tokenizer: "PreTrainedTokenizerBase",
    messages: Sequence[Mapping[str, Json]],
    token_ids: Iterable[int],
    tools: Sequence[object] | None = None,
    *,
    chat_template_kwargs: Mapping[str, Json] | None = None,
    continue_final_message: bool | None = None,
) -> Message:
    """The assistant's message that these new tokens spell, as `Generator.chat` would give it.

    It has a `content`, and `reasoning_content` and `tool_calls` if the reply has those.

    Args:
        tokenizer: Its `response_template` gives the format, or else its chat template does.
        messages: The conversation that was answered. Its prompt may have opened a thought.
        token_ids: What followed that prompt. The token that ends the turn may be there or not,
            and whatever comes after it is left out.
        tools: Those that were offered. Without any, only a `response_template` reads calls.
        chat_template_kwargs: The variables that the prompt was written with.
        continue_final_message: Whether the tokens go on with the last message. By default, only
            if that one is the assistant's.
    """
    ids = _checked_ids(token_ids)
    conversation = Conversation.parse(messages, tools, chat_template_kwargs, with_images=True)
    prompt = ChatEncoder(tokenizer).prompt(conversation, continue_final_message, is_checked=False)
    require_readable_calls(tokenizer, prompt)

    parser = reply_parser(tokenizer, prompt)
    context = [] if prompt.continued is None else prompt.ids[-CONTEXT_TOKENS:]
    decoder = IncrementalDecoder(tokenizer, context)
    end_ids = _end_ids(tokenizer, prompt)
    for id in takewhile(lambda id: id not in end_ids, ids):
        parser.add(id, decoder.add(id))
    parser.finish(decoder.flush())
    return parser.message()


def reply_parser(
    tokenizer: "PreTrainedTokenizerBase", prompt: ChatPrompt, *, has_grammar: bool = False
) -> ReplyParser:
    """A grammar allows calls in the learned format, so then that is the one to read them by."""
    tools = prompt.conversation.tools
    if response_template(tokenizer) is not None and not (tools and has_grammar):
        end_ids = _end_ids(tokenizer, prompt)
        return TemplateParser(tokenizer, prompt.ids, end_ids, tools, prompt.continued)
    return FormatParser(prompt.format, tools, prompt.prompted, prompt.continued)


def require_readable_calls(tokenizer: "PreTrainedTokenizerBase", prompt: ChatPrompt) -> None:
    """Otherwise a reply that calls a tool would come back as one that doesn't, or as another."""
    tools, format = prompt.conversation.tools, prompt.format
    if not tools or response_template(tokenizer):
        return
    if not format.calls:
        raise JaxModelsError(
            "This chat template doesn't write tool calls in a way that can be read back. "
            "Leave out the tools, or use another template.",
            python_advice="Or give the tokenizer a response_template.",
        )
    takes_any_name = format.calls[0].envelope is not None and format.channels is None
    for name in (function_of(tool)["name"] for tool in tools):
        if not takes_any_name and not NAME.fullmatch(name):
            raise JaxModelsError(
                f"A call of {name!r:.60} couldn't be read back in this model's format. "
                "Give the tool a name of letters, digits, dots, hyphens and underscores."
            )


def _end_ids(tokenizer: "PreTrainedTokenizerBase", prompt: ChatPrompt) -> list[int]:
    return [id for id in (*prompt.format.end_ids, tokenizer.eos_token_id) if id is not None]


def _checked_ids(token_ids: Iterable[int]) -> list[int]:
    given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    ids = list(given) if is_list else []
    if not is_list or not all(is_int(id, 0) for id in ids):
        raise JaxModelsError(f"token_ids must be a list of one reply's ids, not {token_ids!r:.60}.")
    return [int(id) for id in ids]
