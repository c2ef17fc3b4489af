"""`jm.Generator`: prompts in, text out."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from jaxmodels.engine.adapters import open_adapters
from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.engine import submit
from jaxmodels.engine.growing import GrowingEngine
from jaxmodels.engine.prompts import Messages, Prompt, as_list, is_conversation
from jaxmodels.engine.requests import Request, Requests
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.progress import showing_compilation
from jaxmodels.sharding.hosts import shared_seed


class Stream(Iterator[str]):
    """Pieces of text as they are generated. They join to exactly `completion.text`."""

    def __init__(self, updates: Iterator[tuple[int, Update]]) -> None:
        self._updates = updates
        self._unread: deque[str] = deque()
        self._completion: Completion | None = None

    def __next__(self) -> str:
        while not self._unread and self._read():
            pass
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    @property
    def completion(self) -> Completion:
        """The whole result. It generates whatever hasn't been read yet."""
        while self._read():
            pass
        if self._completion is None:
            raise JaxModelsError("This generation was interrupted, so it has no completion.")
        return self._completion

    def _read(self) -> bool:
        for _, update in self._updates:
            self._completion = update.completion
            self._unread += [update.text] if update.text else []
            return True
        return False


class Generator:
    """Generates from a causal language model, on whatever mesh the model is.

    A prompt is a text, a list of token ids, or a conversation: a list of
    `{"role": ..., "content": ...}` messages, to which the chat template is applied. For a
    model that takes images it may also be an image, or a list of images and texts. An image is a
    `pathlib.Path`, a Pillow image or an array. If its chat template writes images, a message's
    content may have parts like `{"type": "image", "path": ...}`.

    Every method takes the same options, with defaults from the checkpoint's generation config:
    the fields of `jm.Sampling`, and

    - `max_new_tokens`: 256 if the checkpoint doesn't say, or as many as the context allows.
    - `stop_strings`: a text, or several, that end a completion and are left out of it.
    - `seed`: the same one gives the same text on any mesh. By default, a new one for each call.
    - `prompt_lookup_num_tokens`: speculative decoding, with drafts of this many tokens from
      earlier in the text. It is faster where an answer copies its prompt, and changes no token.
    - `presence_penalty`, `frequency_penalty`: from -2 to 2, as in OpenAI's API.
    - `top_logprobs`: also return this many of the likeliest tokens at each place, up to 20.
    - `prompt_logprobs`: whether to score the prompt's own tokens too.
    - `json_schema`: a dict. The text is then JSON that fits it, unless it is cut off.
    - `adapter`: the name of one of `adapters`.
    - `do_sample`: rarely needed, since giving any sampling option turns sampling on.

    Conversations also take these, which mean what they do in transformers or OpenAI's API:

    - `tools`: functions, or their JSON schemas. The reply's calls are in its `tool_calls`.
    - `tool_choice`: "required" or a tool's name makes the reply one valid call. "none" hides the
      tools. The default is "auto".
    - `chat_template_kwargs`: variables for the template, like `{"enable_thinking": False}`.
    - `continue_final_message`: whether to go on with the last message instead of answering it.
      By default, only if that one is the assistant's.

    Args:
        model: From `jm.load`.
        tokenizer: From `jm.load_tokenizer`. Prompts of ids need none.
        batch_size: The most prompts to run together. By default, 8 for each data-parallel copy,
            and fewer once they are over 512 tokens long.
        adapters: LoRA adapters by name, as for `jm.Engine`.
        assistant_model: A draft model, likewise.
        num_assistant_tokens: How many tokens that drafts at a time.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Any = None,
        *,
        batch_size: int | None = None,
        adapters: Mapping[str, Location] | None = None,
        assistant_model: CausalLM | None = None,
        num_assistant_tokens: int | None = None,
    ) -> None:
        require_weights(model)
        opened, self.batch_size = open_adapters(adapters), batch_size
        self._requests = Requests(model, tokenizer, opened)
        self._new_engine: Callable[..., GrowingEngine] = partial(
            GrowingEngine,
            model,
            tokenizer,
            adapters=opened,  # type: ignore[arg-type]  # so that they are read once
            assistant_model=assistant_model,
            num_assistant_tokens=num_assistant_tokens,
        )
        self._engine = self._new_engine(batch_size=self._slots)
        # Streams share the engine, so whichever call steps it leaves the others their updates.
        self._inboxes: dict[int, deque[Update]] = {}
        self._abandoned: list[int] = []
        self._lock = threading.Lock()

    @property
    def model(self) -> CausalLM:
        """The one that it was given."""
        return self._requests.model

    @property
    def tokenizer(self) -> Any:
        """The one that it was given, or None."""
        return self._requests.tokenizer

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> list[Completion]:
        """A completion for each prompt, in their order."""
        requests = self._prepare(as_list(prompts), options)
        # Longest first, so that a lack of memory shows at once.
        requests.sort(key=lambda request: -len(request.prompt.ids))
        done = {place: u.completion for place, u in self._run(requests) if u.completion}
        return [done[place] for place in range(len(requests))]

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """The text that follows one prompt, piece by piece. A conversation works as in `chat`."""
        if self.tokenizer is None:
            raise JaxModelsError("Streaming gives text, so the Generator needs a tokenizer.")
        requests = self._prepare([prompt], options)
        return Stream(self._run(requests, is_stream=True, remember=is_conversation(prompt)))

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """The assistant's next turn, with any `tool_calls` that it makes.

        Pass the whole conversation each time. The part that it shares with the previous one is
        still in the cache, and isn't computed again.
        """
        if not is_conversation(messages):
            raise JaxModelsError('chat takes messages, like [{"role": "user", "content": "Hi"}].')
        return self.stream(messages, **options).completion

    @property
    def _slots(self) -> int:
        return 8 * self.model.layout.shards("batch") if self.batch_size is None else self.batch_size

    def _prepare(self, prompts: list[Any], options: dict[str, Any]) -> list[Request]:
        return self._requests.prepare(prompts, options, shared_seed(self.model.mesh))

    def _run(
        self, requests: list[Request], *, is_stream: bool = False, remember: bool = False
    ) -> Iterator[tuple[int, Update]]:
        """Each update with its request's place. With `remember`, the cache outlives the call."""
        waiting, inbox, places = deque(requests), deque[Update](), dict[int, int]()
        is_mid_line = False  # whether the caller may be printing a stream
        try:
            while waiting or places:
                with self._lock:
                    if not self._inboxes and self._engine.batch_size != self._slots:
                        self._engine = self._new_engine(batch_size=self._slots)
                    while waiting and len(places) < self._at_once(waiting[0]):
                        id = submit(self._engine, waiting[0])
                        places[id], self._inboxes[id] = waiting.popleft().place, inbox
                    if not inbox:
                        with showing_compilation(not is_mid_line):
                            self._step()
                while inbox:
                    is_mid_line = is_stream
                    if (update := inbox.popleft()).error:
                        raise update.error
                    yield places.pop(update.id) if update.is_last else places[update.id], update
        except GeneratorExit:
            # The garbage collector can get here in the middle of a step, so the next one cancels.
            self._abandoned += places
            raise
        except BaseException:
            self._abandoned += places
            self._rest(remember)
            raise
        self._rest(remember)

    def _rest(self, after_chat: bool) -> None:
        with self._lock:
            self._cancel_abandoned()
            self._engine.rest(after_chat=after_chat)

    def _at_once(self, longest: Request) -> int:
        usual = min(8, max(1, 4096 // len(longest.prompt.ids)))
        return self.batch_size or usual * self.model.layout.shards("batch")

    def _step(self) -> None:
        self._cancel_abandoned()
        for update in self._engine.step():
            self._inboxes[update.id].append(update)
            if update.is_last:
                del self._inboxes[update.id]

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            if self._inboxes.pop(id := self._abandoned.pop(), None) is not None:
                self._engine.cancel(id)
