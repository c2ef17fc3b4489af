"""Sampling episodes from an engine that runs on the arrays in training.

An *episode* is all that follows a prompt: one completion, or with tools several turns and their
results. It only ever grows by tokens. Nothing that was sampled is rendered or tokenized again.

All episodes take each turn together, so a run's steps are batched alike whenever it is repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.checkpoints.generation_config import generation_settings
from jaxmodels.data.row_formats import Row
from jaxmodels.engine.budget import choose_pages
from jaxmodels.engine.completion import Completion
from jaxmodels.engine.engine import Engine, submit
from jaxmodels.engine.prompts import TokenizedPrompt
from jaxmodels.engine.requests import Request, RequestBuilder
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.sharding.hosts import as_on_first_host
from jaxmodels.sharding.parameters import copied
from jaxmodels.text.chat import ChatEncoder, ChatPrompt
from jaxmodels.text.conversation import Message, ToolCall, tool_call
from jaxmodels.text.replies.templated import response_template
from jaxmodels.training.rollouts.calling import outcomes
from jaxmodels.training.rollouts.options import RolloutOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SPARE_PAGES = 2  # for each episode. The scheduler holds a prompt back unless there are some


class PromptRow(NamedTuple):
    name: str  # for messages, like "Line 3 of a.csv"
    columns: Row  # with the `prompt`
    ids: list[int]


@dataclass
class Episode:
    """What has followed one prompt so far.

    Attributes:
        ids: The sampled tokens, and between two turns those of the tools' results.
        logprobs: The sampler's for each of them, at its temperature. None for a result's.
        completion: As trl gives it to a reward: a text, or after a chat a list of messages.
        is_truncated: Whether its last turn ran out of tokens.
    """

    prompt: PromptRow
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    completion: Json = field(default_factory=list)
    is_truncated: bool = False
    tool_calls: int = 0
    tool_failures: int = 0

    @property
    def sampled_length(self) -> int:
        return len(self.logprobs) - self.logprobs.count(None)


class _Turn(NamedTuple):
    episode: Episode
    request: Request


class EpisodeSampler:
    """For up to `capacity` episodes at once, whose prompts have up to `longest_prompt` tokens.

    Attributes:
        longest_episode: The most tokens that one can have, with its prompt.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: "PreTrainedTokenizerBase",
        options: RolloutOptions,
        capacity: int,
        longest_prompt: int,
    ) -> None:
        """`model` may be abstract."""
        self.longest_episode = min(longest_prompt + options.max_new_tokens, context_length(model))
        self._tokenizer = tokenizer
        self._options = options
        self._capacity = capacity
        self._mesh = model.mesh
        self._tools = {tool.__name__: tool for tool in options.tools}
        self._requests = RequestBuilder(_with_only_its_eos(model), tokenizer)
        self._chats = ChatEncoder(tokenizer) if options.tools else None
        self._engine: Engine | None = None

    def require_continuable(self, prompt: PromptRow) -> None:
        """Refuse a template in which a tool's result can't follow a call."""
        for name in self._tools:
            request = self._first_request(prompt, seed=0)
            result = {"role": "tool", "name": name, "content": "0"}
            self._following(request, [tool_call(name, {})], [result])

    def sample(
        self, model: CausalLM, prompts: Sequence[PromptRow], count: int, seed: int
    ) -> list[Episode]:
        """`count` for each prompt. One's draws depend only on `seed`, its place and its turn."""
        turns: list[_Turn] = []
        for prompt in prompts:
            request = self._first_request(prompt, seed)
            for _ in range(count):
                turns.append(_Turn(Episode(prompt), replace(request, place=len(turns))))
        episodes = [turn.episode for turn in turns]
        # Each group's first goes ahead, so that the others find their whole prompt in the cache.
        turns.sort(key=lambda turn: turn.request.place % count > 0)

        engine = self._engine_for(model)
        try:
            rounds_of_calls = 0
            while turns:
                self._take(engine, turns)
                if rounds_of_calls == self._options.max_tool_calling_iterations:
                    break
                turns = self._after_calls(turns)
                rounds_of_calls += 1
        finally:
            engine.release_cache()
        return episodes

    # The engine.

    def _engine_for(self, model: CausalLM) -> Engine:
        model = _with_only_its_eos(model)
        if self._engine is not None:
            self._engine.update_weights(model)
            return self._engine
        self._engine = Engine(
            model,
            self._tokenizer,
            batch_size=self._capacity,
            cache_tokens=self._cache_tokens(model),
        )
        if self._engine.max_length < self.longest_episode:
            raise JaxModelsError(
                f"The memory has room for a completion and its prompt of {self._engine.max_length} "
                f"tokens, and one may take {self.longest_episode}. Lower max_new_tokens."
            )
        return self._engine

    def _cache_tokens(self, model: CausalLM) -> int:
        """Enough for every episode at its longest, or else what an engine takes by default."""
        page_size = platform_of(model.layout).page_size
        replicas = model.layout.shards("batch")
        episodes = -(-self._capacity // replicas)
        needed = episodes * (-(-self.longest_episode // page_size) + _SPARE_PAGES)
        pages = min(needed, choose_pages([model], None, episodes, int8=False))
        return replicas * pages * page_size

    def _first_request(self, prompt: PromptRow, seed: int) -> Request:
        options = self._options
        given = {
            "max_new_tokens": self._room_after(prompt),
            "temperature": options.temperature,
            "top_k": options.top_k,
            "top_p": options.top_p,
            "min_p": options.min_p,
            "repetition_penalty": options.repetition_penalty,
            "logprobs": True,
            **options.chat_options,
        }
        (request,) = self._requests.prepare([prompt.columns["prompt"]], given, seed)
        # With the ids from when the run began, which may hold that day's date.
        tokenized = request.prompt._replace(ids=prompt.ids)
        return replace(request, prompt=tokenized, has_tempered_logprobs=True)

    def _room_after(self, prompt: PromptRow) -> int:
        return min(self._options.max_new_tokens, self.longest_episode - len(prompt.ids))

    def _take(self, engine: Engine, turns: list[_Turn]) -> None:
        episodes = {submit(engine, request): episode for episode, request in turns}
        while engine.is_busy:
            for update in engine.step():
                episode = episodes[update.id]
                if update.error is not None:
                    raise update.error
                if update.completion is not None:
                    self._record(episode, update.completion)

    def _record(self, episode: Episode, turn: Completion) -> None:
        assert turn.logprobs is not None
        episode.ids += turn.token_ids
        episode.logprobs += turn.logprobs
        episode.is_truncated = turn.finish_reason == "length"
        if turn.message is not None and (self._tools or response_template(self._tokenizer)):
            episode.completion.append(turn.message)
            return
        # As in trl, whose rewards look for a thought's marks in the content.
        text = self._tokenizer.decode(turn.token_ids, skip_special_tokens=True)
        is_chat = turn.message is not None
        episode.completion = [{"role": "assistant", "content": text}] if is_chat else text

    # Tools.

    def _after_calls(self, turns: list[_Turn]) -> list[_Turn]:
        """Run the calls that these turns made, and return the turns that follow their results."""
        if not self._tools:
            return []
        calling = [turn for turn in turns if _last_calls(turn.episode)]
        calls = [call for turn in calling for call in _last_calls(turn.episode)]
        results = iter(as_on_first_host(self._mesh, partial(self._run, calls)))

        next_turns = []
        for episode, request in calling:
            messages = []
            for call in _last_calls(episode):
                content, has_failed = next(results)
                episode.tool_calls += 1
                episode.tool_failures += has_failed
                messages.append(
                    {"role": "tool", "name": call["function"]["name"], "content": content}
                )
            next_request = self._continued(episode, request, messages)
            if next_request is not None:
                next_turns.append(_Turn(episode, next_request))
        return next_turns

    def _run(self, calls: list[ToolCall]) -> list[tuple[str, bool]]:
        """Each result as a text, and whether it is an error. As in trl, the model reads those."""
        results = outcomes(partial(self._call, **call["function"]) for call in calls)
        return [
            (str({"error": str(result)}), True)
            if isinstance(result, Exception)
            else (str(result), False)
            for result in results
        ]

    def _call(self, name: str, arguments: Row) -> object:
        if name not in self._tools:
            raise LookupError(f"Tool {name} not found.")
        return self._tools[name](**arguments)

    def _continued(
        self, episode: Episode, request: Request, results: list[Message]
    ) -> Request | None:
        """The next turn's request. None ends the episode at its calls, without their results."""
        try:
            following = self._following(request, _last_calls(episode), results)
        except JaxModelsError:  # the model's own doing, such as two calls where one is allowed
            return None
        room = self._room_after(episode.prompt) - len(episode.ids) - len(following.ids)
        if room < 1:
            return None
        episode.ids += following.ids
        episode.logprobs += [None] * len(following.ids)
        episode.completion += results
        ids = episode.prompt.ids + episode.ids
        return replace(
            request,
            prompt=TokenizedPrompt(ids, [], following._replace(ids=ids)),
            max_new_tokens=room,
            place=request.place + self._capacity,  # which no other turn has
        )

    def _following(
        self, request: Request, calls: list[ToolCall], results: list[Message]
    ) -> ChatPrompt:
        assert self._chats is not None
        assert request.prompt.chat is not None
        ends = request.options.sampling.eos_ids
        return self._chats.after_calls(request.prompt.chat, calls, results, ends)


def _last_calls(episode: Episode) -> list[ToolCall]:
    return [] if episode.is_truncated else episode.completion[-1].get("tool_calls", [])


def _with_only_its_eos(model: CausalLM) -> CausalLM:
    """The same arrays. The checkpoint's way of sampling isn't the policy that the loss is about."""
    view = copied(model)
    settings = generation_settings(model.config, model.generation_config)
    view.generation_config = {"eos_token_id": settings["eos_token_id"]}
    return view
