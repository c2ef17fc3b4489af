"""`jm.Generator`: prompts in, text out. It steps an engine for its caller.

Several streams may be open at once, also on several threads. They share the engine, and whichever
call steps it leaves each of the others its updates, in that call's inbox.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.engine import LARGEST_BATCH, requests_of, submit
from jaxmodels.engine.options import OptionValue, OptionValues
from jaxmodels.engine.prompts import Messages, Prompt, as_list, is_conversation
from jaxmodels.engine.requests import Request
from jaxmodels.engine.resizing_engine import ResizingEngine
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.progress import showing_compilation
from jaxmodels.sharding.hosts import shared_seed
from jaxmodels.text.replies.pieces import Piece

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# By default, a replica runs this many prompts at once, or as many as have this many tokens.
_DEFAULT_BATCH_PER_REPLICA = 8
_DEFAULT_TOKENS_PER_REPLICA = 4096


class _PlacedUpdate(NamedTuple):
    place: int  # of its prompt, among those of the call
    update: Update


class Stream(Iterator[str]):
    """Pieces of text as they are generated. They join to exactly `completion.text`."""

    def __init__(self, updates: Iterator[_PlacedUpdate]) -> None:
        self._updates = updates
        self._unread: deque[str] = deque()
        self._unread_pieces: deque[Piece] = deque()
        self._completion: Completion | None = None

    def __next__(self) -> str:
        while not self._unread:
            if not self._take_update():
                raise StopIteration
        return self._unread.popleft()

    def pieces(self) -> Iterator[Piece]:
        """For a chat, in place of the text: the thought, the content and the calls, told apart."""
        while self._unread_pieces or self._take_update():
            if self._unread_pieces:
                yield self._unread_pieces.popleft()

    @property
    def completion(self) -> Completion:
        """The whole result. It generates whatever hasn't been read yet."""
        while self._take_update():
            pass
        if self._completion is None:
            raise JaxModelsError("This generation was interrupted, so it has no completion.")
        return self._completion

    def _take_update(self) -> bool:
        """Returns whether there was one."""
        placed = next(self._updates, None)
        if placed is None:
            return False
        self._completion = placed.update.completion
        self._unread_pieces += placed.update.pieces
        if placed.update.text:
            self._unread.append(placed.update.text)
        return True


class _Call:
    """The requests of one call to a generator."""

    def __init__(self, requests: list[Request]) -> None:
        self.waiting = deque(requests)  # that the engine hasn't been given yet
        self.places: dict[int, int] = {}  # of the unfinished others, by their ids in the engine
        self.inbox: deque[Update] = deque()

    def take_update(self) -> _PlacedUpdate:
        update = self.inbox.popleft()
        if update.error is not None:
            raise update.error
        place = self.places[update.id]
        if update.is_last:
            del self.places[update.id]
        return _PlacedUpdate(place, update)


class Generator:
    """Generates from a language model or an encoder-decoder, on whatever mesh the model is.

    A prompt is a text, a list of token ids, or a conversation: a list of
    `{"role": ..., "content": ...}` messages, to which the chat template is applied. For a
    model that takes images it may also be an image, or a list of images and texts. An image is a
    `pathlib.Path`, a Pillow image or an array. If its chat template writes images, a message's
    content may have parts like `{"type": "image", "path": ...}`.

    Every method takes the same options, with defaults from the checkpoint's generation config:
    the fields of `jm.Sampling`, and

    - `max_new_tokens`: 256 if the checkpoint doesn't say, or as many as the context allows.
    - `max_length`, `min_length`: as in transformers, these count the prompt too. For an
      encoder-decoder they count the decoder's first token instead.
    - `num_beams`: above 1, a beam search with up to 16 beams, whose text comes only at its end.
      `length_penalty` and `early_stopping` are transformers'. A method that the caller asks for,
      beams or sampling, replaces the checkpoint's.
    - `no_repeat_ngram_size`: no run of this many tokens comes twice.
    - `suppress_tokens`, `begin_suppress_tokens`: ids that never come, or never come first.
    - `forced_bos_token_id`, `forced_eos_token_id`: the second token of all, and the last that
      there is room for. Pass `[]` to turn a checkpoint's off.
    - `decoder_input_ids`: for an encoder-decoder, the ids that its answer goes on from.
    - `stop_strings`: a text, or several, that end a completion and are left out of it.
    - `seed`: the same one gives the same text on any mesh. By default, a new one for each call.
    - `prompt_lookup_num_tokens`: speculative decoding, with drafts of this many tokens from
      earlier in the text. It is faster where an answer copies its prompt, and changes no token.
    - `presence_penalty`, `frequency_penalty`: from -2 to 2, as in OpenAI's API.
    - `logit_bias`: a dict from up to 300 token ids to what is added to their logits, within ±100.
    - `top_logprobs`: also return this many of the likeliest tokens at each place, up to 20.
    - `prompt_logprobs`: whether to score the prompt's own tokens too.
    - `json_schema`: a dict. The text is then JSON that fits it, unless it is cut off.
    - `adapter`: the name of one of `adapters`.
    - `do_sample`: rarely needed, since giving any sampling option turns sampling on.

    Conversations also take these, which mean what they do in transformers or OpenAI's API:

    - `tools`: functions, or their JSON schemas. The reply's calls are in its `tool_calls`.
    - `tool_choice`: "required" or a tool's name makes the reply one valid call. "none" hides the
      tools. The default is "auto", under which a tool with `"strict": True` gets valid arguments.
    - `reasoning_effort`: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
    - `thinking_token_budget`: after this many tokens, a thought is closed for the model.
    - `chat_template_kwargs`: variables for the template, like `{"enable_thinking": False}`.
    - `continue_final_message`: whether to go on with the last message instead of answering it.
      By default, only if that one is the assistant's.

    Args:
        model: From `jm.load`.
        tokenizer: From `jm.load_tokenizer`. Prompts of ids need none.
        batch_size: The most prompts to run together. By default, 8 for each data-parallel
            replica, and fewer once they are over 512 tokens long.
        adapters: LoRA adapters by name, as for `jm.Engine`.
        assistant_model: A draft model, likewise.
        num_assistant_tokens: How many tokens that drafts at a time.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        batch_size: int | None = None,
        adapters: Mapping[str, Location] | None = None,
        assistant_model: CausalLM | None = None,
        num_assistant_tokens: int | None = None,
    ) -> None:
        require_weights(model)
        self._batch_size = batch_size
        self._replicas = model.layout.shards("batch")
        if batch_size is None:
            batch_size = _DEFAULT_BATCH_PER_REPLICA * self._replicas
        self._engine = ResizingEngine(
            model,
            tokenizer,
            batch_size=batch_size,
            adapters=adapters,
            assistant_model=assistant_model,
            num_assistant_tokens=num_assistant_tokens,
        )
        self._calls: dict[int, _Call] = {}  # by the id of each unfinished request
        self._abandoned: list[int] = []  # the ids of requests that nobody waits for any more
        self._lock = threading.Lock()

    @property
    def model(self) -> CausalLM:
        """The one that it was given."""
        return self._engine.model

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        """The one that it was given, or None."""
        return self._engine.tokenizer

    @property
    def batch_size(self) -> int | None:
        """The one that it was given, or None."""
        return self._batch_size

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        *,
        num_return_sequences: int = 1,
        **options: OptionValue,
    ) -> list[Completion]:
        """A completion for each prompt, in their order.

        With `num_return_sequences`, each prompt has that many in a row. They are drawn apart, and
        share the prompt's prefill. After a beam search they are its best answers, in order.
        """
        require_int("num_return_sequences", num_return_sequences, 1, LARGEST_BATCH)
        requests = self._prepare(as_list(prompts), options)
        beams = requests[0].options.beams.num_beams if requests else 1
        if beams == 1:
            return self._complete(_repeated(requests, num_return_sequences))
        if num_return_sequences > beams:
            raise JaxModelsError(
                f"num_return_sequences can be at most num_beams, which is {beams}."
            )
        answers = [[best, *best.runners_up] for best in self._complete(requests)]
        if any(len(found) < num_return_sequences for found in answers):
            raise JaxModelsError(f"The options allow fewer than {num_return_sequences} answers.")
        return [answer for found in answers for answer in found[:num_return_sequences]]

    def stream(self, prompt: Prompt, **options: OptionValue) -> Stream:
        """The text that follows one prompt, piece by piece. A conversation works as in `chat`."""
        if self.tokenizer is None:
            raise JaxModelsError("Streaming gives text, so the Generator needs a tokenizer.")
        requests = self._prepare([prompt], options)
        return Stream(self._run(requests, is_stream=True, is_chat=is_conversation(prompt)))

    def chat(self, messages: Messages, **options: OptionValue) -> Completion:
        """The assistant's next turn, whose `message` has its thought, its content and its calls.

        Pass the whole conversation each time. The part that it shares with the previous one is
        still in the cache, and isn't computed again.
        """
        if not is_conversation(messages):
            raise JaxModelsError('chat takes messages, like [{"role": "user", "content": "Hi"}].')
        return self.stream(messages, **options).completion

    def _prepare(self, prompts: list[Prompt], options: OptionValues) -> list[Request]:
        return requests_of(self._engine).prepare(prompts, options, shared_seed(self.model.mesh))

    def _complete(self, requests: list[Request]) -> list[Completion]:
        # Longest first, so that a lack of memory shows at once.
        completions = {}
        for place, update in self._run(
            sorted(requests, key=lambda request: -request.prompt.given_length)
        ):
            if update.completion is not None:
                completions[place] = update.completion
        return [completions[place] for place in range(len(requests))]

    def _run(
        self, requests: list[Request], *, is_stream: bool = False, is_chat: bool = False
    ) -> Iterator[_PlacedUpdate]:
        """The updates of these requests, as they come. A chat's cache outlives the call."""
        call = _Call(requests)
        may_be_printing = False  # then a note on compiling would break into the caller's line
        try:
            while call.waiting or call.places:
                with self._lock:
                    self._submit_more(call)
                    if not call.inbox:
                        with showing_compilation(not may_be_printing):
                            self._step()
                while call.inbox:
                    may_be_printing = is_stream
                    yield call.take_update()
        except GeneratorExit:
            # The garbage collector can get here in the middle of a step, so the next one cancels.
            self._abandoned += call.places
            raise
        except BaseException:
            self._abandoned += call.places
            self._clean_up(is_chat)
            raise
        self._clean_up(is_chat)

    def _submit_more(self, call: _Call) -> None:
        """Only as many as can run, since the cache grows to fit all that the engine has."""
        while call.waiting and len(call.places) < self._batch_size_for(call.waiting[0]):
            request = call.waiting.popleft()
            id = submit(self._engine, request)
            call.places[id] = request.place
            self._calls[id] = call

    def _batch_size_for(self, request: Request) -> int:
        if self._batch_size is not None:
            return self._batch_size
        fitting = max(1, _DEFAULT_TOKENS_PER_REPLICA // request.prompt.given_length)
        return min(fitting, _DEFAULT_BATCH_PER_REPLICA) * self._replicas

    def _step(self) -> None:
        self._cancel_abandoned()
        for update in self._engine.step():
            self._calls[update.id].inbox.append(update)
            if update.is_last:
                del self._calls[update.id]

    def _clean_up(self, is_chat: bool) -> None:
        with self._lock:
            self._cancel_abandoned()
            self._engine.shrink_if_idle(after_chat=is_chat)

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            id = self._abandoned.pop()
            if self._calls.pop(id, None) is not None:
                self._engine.cancel(id)


def _repeated(requests: list[Request], count: int) -> list[Request]:
    if count > 1 and any(request.options.sampling.temperature == 0 for request in requests):
        raise JaxModelsError(
            f"Greedy decoding would give the same completion {count} times. With "
            "num_return_sequences, pass a temperature above 0."
        )
    return [
        replace(request, place=request.place * count + number)
        for request in requests
        for number in range(count)
    ]
