"""Learning how a template ends an answer, by having it render a made-up exchange.

The result depends on the template, the tools and the variables, and not on the messages. So it is
kept, and the chats that follow render no probe.
"""

import json
from functools import lru_cache
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError
from jaxmodels.text.conversation import REASONING_KEYS, Conversation
from jaxmodels.text.template import ChatTemplate, bind_source
from jaxmodels.text.turns import Turns

_KEPT_RESULTS = 16  # few, since a key holds its tools


class ProbeSetting(NamedTuple):
    """All that a probe depends on. It is made of texts, so that it can be a cache's key."""

    source: str
    inputs: str  # JSON of the template's defaults, the tools and the variables

    @classmethod
    def of(cls, template: ChatTemplate, conversation: Conversation) -> "ProbeSetting":
        inputs = [template.defaults, conversation.tools, conversation.variables]
        return cls(template.source(conversation), json.dumps(inputs, default=str))


@lru_cache(_KEPT_RESULTS)
def text_after_an_answer(setting: ProbeSetting) -> str:
    """What the template writes after the content of an answer, such as its end token."""
    try:
        return _exchange(setting, content=".").closing()
    except JaxModelsError:  # the template may refuse so short a conversation
        return ""


@lru_cache(_KEPT_RESULTS)
def text_of_a_reasoned_answer(setting: ProbeSetting) -> str:
    """What the template writes for an answer with reasoning, up to the end of its content."""
    try:
        turn = _exchange(setting, content=".", **dict.fromkeys(REASONING_KEYS, ".")).turn(1)
    except JaxModelsError:  # the template may write no reasoning
        return ""
    return turn.reply.removesuffix(turn.closing)


def _exchange(setting: ProbeSetting, **answer: str) -> Turns:
    """One question, and an answer with these fields."""
    defaults, tools, variables = json.loads(setting.inputs)
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", **answer}]
    conversation = Conversation(messages, tools, variables)
    return Turns(conversation, bind_source(setting.source, defaults, conversation, None))
