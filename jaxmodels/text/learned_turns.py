"""The turns that training learns from a chat, each with the prompt that would generate it.

`Turns` finds one by rendering the conversation up to it. This adds two things. A thought is put
back where the template drops it. And a long chat takes time in proportion to its length, as long
as the template doesn't rewrite its past.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, pairwise

from jaxmodels.errors import JaxModelsError
from jaxmodels.text.conversation import REASONING_KEYS, Conversation, Message, Tool
from jaxmodels.text.replies.formats import Prompted, Thought
from jaxmodels.text.template import Render
from jaxmodels.text.turns import Turn, Turns

_FEWEST_TO_GUESS = 4  # for fewer turns, checking the guesses would cost more than they save


class LearnedTurns:
    """`thought` is None if the template's replies are in parts, where it writes them all."""

    def __init__(self, conversation: Conversation, render: Render, thought: Thought | None) -> None:
        self._conversation = conversation
        self._render = render
        self._thought = thought
        self._turns = Turns(conversation, render, thought)

    def whole(self) -> str:
        return self._turns.whole()

    def at(self, answers: Sequence[int]) -> Iterator[Turn]:
        """The turns of the messages at these indices, in order."""
        done = 0
        while done < len(answers):
            first = self.turn(answers[done])
            yield first
            run = self._run_after(first, answers[done:])
            yield from run
            done += 1 + len(run)

    def turn(self, index: int) -> Turn:
        try:
            return self._turns.turn(index)
        except JaxModelsError:
            turn = self._turn_with_its_thought(index)
            if turn is None:
                raise
            return turn

    def _of(self, messages: list[Message]) -> "LearnedTurns":
        conversation = self._conversation._replace(messages=messages)
        return LearnedTurns(conversation, self._render, self._thought)

    # Long chats

    def _run_after(self, first: Turn, answers: Sequence[int]) -> list[Turn]:
        """The turns after `first`, which is at `answers[0]`, as long as each extends the last.

        They are guessed from short excerpts. The last one's prompt holds all the others, so one
        whole rendering shows whether every guess was right.
        """
        if len(answers) <= _FEWEST_TO_GUESS:
            return []
        run = []
        with suppress(JaxModelsError):  # the whole rendering will report it, at the right message
            for turn in self._guesses(first, answers):
                run.append(turn)  # those before an error are kept
        if not run:
            return run
        last_prompt = "".join(turn.prompt for turn in (first, *run))
        if Turn(last_prompt, run[-1].reply, run[-1].closing) == self.turn(answers[len(run)]):
            return run
        return [self.turn(index) for index in answers[1 : 1 + len(run)]]

    def _guesses(self, first: Turn, answers: Sequence[int]) -> Iterator[Turn]:
        """An excerpt has the chat's opening, the answer before, and what follows that."""
        messages = self._conversation.messages
        first_answer = next(i for i in count(1) if messages[i]["role"] == "assistant")
        opening = messages[:first_answer]
        opening_prompt = self._render(opening, self._conversation.tools, True)

        previous = first
        for before, index in pairwise(answers):
            excerpt = [*opening, *messages[before : index + 1]]
            turn = self._of(excerpt).turn(len(excerpt) - 1)
            if not turn.prompt.startswith(opening_prompt + _without_closing(previous)):
                return
            previous = turn._replace(
                prompt=turn.prompt[len(opening_prompt) :], extends_last_prompt=True
            )
            yield previous

    # Thoughts

    def _turn_with_its_thought(self, index: int) -> Turn | None:
        """For a template that drops thoughts, or whose prompt has marks that its answers lack.

        The reply is then what the model would write: the rest of the thought, and the answer.
        """
        thought = self._thought
        if thought is None or not thought.is_known:
            return None
        *context, message = self._conversation.messages[: index + 1]
        reasoning, answer = _split_thought(message, thought)
        prompt = self._render(context, self._conversation.tools, True)
        _, prompted = thought.split_prompt(prompt)
        is_wanted = prompted is not Prompted.ALL if reasoning else prompted is not Prompted.NOTHING
        has_stray_marks = thought.opening.strip() in reasoning + answer["content"]
        if not is_wanted or has_stray_marks:
            return None

        def render(messages: list[Message], tools: list[Tool] | None, as_prompt: bool) -> str:
            text = self._render(messages, tools, as_prompt)
            return thought.split_prompt(text)[0] if as_prompt else text

        conversation = self._conversation._replace(messages=[*context, answer])
        turn = Turns(conversation, render, thought).turn(index)
        reply = thought.after_empty_thought(turn.reply)
        if prompted is Prompted.OPENING and not reasoning and reply != turn.reply:
            reply = turn.reply[
                turn.reply.index(thought.closing.strip()) :
            ]  # as the template has it
        elif prompted is not Prompted.ALL:
            opening = "" if prompted is Prompted.OPENING else thought.opening
            reply = opening + reasoning + thought.closing + reply
        return Turn(prompt, reply, turn.closing)


def _without_closing(turn: Turn) -> str:
    """A template may end its last turn in another way than it ends an earlier one."""
    return turn.reply.removesuffix(turn.closing)


def _split_thought(message: Message, thought: Thought) -> tuple[str, Message]:
    """Its reasoning, from that field or from the start of its content, and the rest of it."""
    answer = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if "reasoning_content" in message:
        return message["reasoning_content"].strip(), answer
    inline, has_closing, content = message["content"].partition(thought.closing.strip())
    if not has_closing:
        return "", answer
    reasoning = inline.strip().removeprefix(thought.opening.strip()).strip()
    return reasoning, answer | {"content": content.lstrip()}
