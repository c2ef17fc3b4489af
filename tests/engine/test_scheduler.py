"""The scheduler and the cache's bookkeeping, with dicts for a device and a hash for a model."""

import random
from itertools import groupby

import pytest

from jaxmodels.engine.options import Options
from jaxmodels.engine.page_memory import PageMemory, window_pages
from jaxmodels.engine.prompts import IMAGE, PlacedImage, TokenizedPrompt
from jaxmodels.engine.recurrent_memory import RecurrentMemory
from jaxmodels.engine.requests import Request
from jaxmodels.engine.schedule import StepShapes
from jaxmodels.engine.scheduler import Scheduler
from jaxmodels.engine.sequence import Sequence

PAGE, CHUNK, LONGEST_PICTURE = 4, 16, 35
SHAPES = StepShapes.of([(1, 8), (1, 16), (2, 8)], [1, 2, 8]).with_room_for(LONGEST_PICTURE)


def next_token(salt, tokens):
    return hash((len(salt), *tokens)) % 3  # few, so that texts often begin alike


def continued(salt, prompt, max_length, eos=None):
    tokens = list(prompt)
    while len(tokens) < max_length:
        tokens.append(next_token(salt, tokens))
        if tokens[-1] == eos:
            break
    return tokens


def with_pictures(prompt):
    """Each run of equal bytes is a picture, whose tokens see each other both ways."""
    ids, images = [], []
    for token, group in groupby(prompt):
        run = range(len(ids), len(ids) + len(list(group)))
        if isinstance(token, bytes):
            images.append(PlacedImage(None, run, token, token, bidirectional_runs=(run,)))
        ids += [IMAGE if isinstance(token, bytes) else token] * len(run)
    return TokenizedPrompt(ids, images)


class Simulation:
    """A key or a state is the whole text up to its token, since a real one depends on all of it."""

    def __init__(
        self,
        pages=100,
        windows=(),
        replicas=1,
        batch_size=4,
        prefix_cache=True,
        state_slots=0,
        longest_chunk=CHUNK,
    ):
        sizes = {0: pages} | {
            w: min(pages, 2 * window_pages(w, longest_chunk, PAGE)) for w in windows
        }

        def memory():
            if state_slots:
                return RecurrentMemory(sizes, PAGE, state_slots, prefix_cache=prefix_cache)
            return PageMemory(sizes, PAGE, prefix_cache=prefix_cache)

        self.scheduler = Scheduler([memory() for _ in range(replicas)], batch_size, SHAPES)
        self.has_state = state_slots > 0
        self.keys, self.states, self.assistant_states = {}, {}, {}
        self.unread, self.log, self.unfinished = [], [], []
        self.was_multi_step = False
        self.unseen_eos = set()  # sequences whose end the device misses, as at a stop string

    def add(self, prompt, count, salt=b"", eos=None):
        options = Options.resolve({"eos_token_id": eos}, {})
        request = Request(with_pictures(prompt), count, options, False, cache_salt=salt)
        sequence = Sequence(request)
        self.scheduler.add(sequence)
        self.unfinished.append(sequence)
        return sequence

    def run_alone(self, prompt, count, multi_step=0, **options):
        sequence = self.add(prompt, count, **options)
        self.finish(multi_step=multi_step)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.unfinished.remove(sequence)
        sequence.pending = 0

    def step(self, propose=None, multi_step=0):
        if propose or multi_step:
            self.read()
        if not len(self.scheduler.decoding) == len(self.scheduler.memories) == 1:
            multi_step = 0
        step = self.scheduler.next_step(propose, multi_step)
        sampled = [] if step is None else self.run(step)
        self.read()
        self.unread, self.was_multi_step = sampled, step is not None and step.is_multi_step

    def finish(self, **options):
        for _ in range(5000):
            if self.unfinished:
                self.step(**options)
        assert not self.unfinished
        for memory in self.scheduler.memories:
            pools = [*memory.pools.values(), *([memory.slots] if self.has_state else [])]
            assert all(pool.free == pool.size for pool in pools)

    def read(self):
        for span, token in self.unread:
            sequence = span.sequence
            if span.is_awaited:
                sequence.append(token)
                if self.was_multi_step and self.ends_on_device(sequence, token):
                    sequence.skip_unread_rows()
                if sequence.finish_reason:
                    self.remove(sequence)
        self.unread = []

    def ends_on_device(self, sequence, token):
        return token in sequence.request.options.ending_ids and sequence not in self.unseen_eos

    def run(self, step):
        for replica, sources, targets in step.page_copies:
            for window, offset in ((w, offset) for w in sources for offset in range(PAGE)):
                held = self.keys.get((replica, window, sources[window], offset))
                self.keys[replica, window, targets[window], offset] = held
        rows_per_replica = len(step.rows) // len(self.scheduler.memories)
        assert all(row // rows_per_replica == span.sequence.replica for row, span in step.spans())
        spans = [span for _, span in step.spans()]
        self.log.append((step.width, sum(span.stop - span.start for span in spans)))
        for sequence in {span.sequence for span in spans}:
            positions = {p for s in spans if s.sequence is sequence for p in range(s.start, s.stop)}
            for run in sequence.request.prompt.bidirectional_runs:
                assert positions.isdisjoint(run) or (positions >= {*run} and step.sees_ahead)
        if not step.is_multi_step:
            return self.forward(spans, step.in_order)
        sampled = []
        for span in spans:
            earlier = [token for _, token in sampled]
            sampled += self.forward([span], in_order=False, just_sampled=earlier)
            if earlier and self.ends_on_device(span.sequence, earlier[-1]):
                break
        return sampled

    def forward(self, spans, in_order, just_sampled=()):
        texts = {span.sequence: self.text_of(span.sequence, just_sampled) for span in spans}
        for span in spans:
            self.check_keys(span, texts[span.sequence], is_reading=False)
        for span in spans:
            self.check_keys(span, texts[span.sequence], is_reading=True)
        if self.has_state:
            for number in range(8):  # a draft model first writes its drafts, one after another
                drafting = [s for s in spans if number < len(s.sequence.drafts)]
                drafting = [s for s in drafting if s.stop == len(s.sequence.tokens) + number]
                self.advance_states(self.assistant_states, drafting, texts, in_order=False)
            for states in (self.assistant_states, self.states):
                self.advance_states(states, spans, texts, in_order)
        return [(s, next_token(s.sequence.salt, texts[s.sequence][: s.stop])) for s in spans]

    def check_keys(self, span, text, is_reading):
        sequence = span.sequence
        for window, pages in sequence.pages.items():
            oldest = max(span.start - window + 1, 0) if window else 0
            for position in range(oldest if is_reading else span.start, span.stop):
                index = position // PAGE - sequence.first_page[window]
                assert index >= 0
                slot = sequence.replica, window, pages[index], position % PAGE
                if is_reading:
                    assert self.keys[slot] == (sequence.salt, text[: position + 1])
                self.keys[slot] = sequence.salt, text[: position + 1]

    def advance_states(self, states, spans, texts, in_order):
        """Rows that needn't run in order may still do so, as under `pp`, so both must be right."""
        before = dict(states)
        for sequence, start, stop, source, target in spans:
            if start:
                expected = sequence.salt, texts[sequence][:start]
                assert states[sequence.replica, source] == expected
                assert in_order or before[sequence.replica, source] == expected
            states[sequence.replica, target] = sequence.salt, texts[sequence][:stop]

    def text_of(self, sequence, just_sampled):
        pending = [t for span, t in self.unread if span.sequence is sequence and span.is_awaited]
        return sequence.tokens + pending + sequence.drafts + list(just_sampled)


@pytest.mark.parametrize("is_recurrent", [False, True], ids=["pages", "slots"])
@pytest.mark.parametrize("seed", range(45))
def test_every_row_reads_its_own_text_and_all_memory_comes_back(seed, is_recurrent):
    rng = random.Random(seed)
    simulation = Simulation(
        pages=rng.choice([16, 20, 40, 200]),
        windows=rng.choice([(), (), (3,), (6, 13)]),
        replicas=rng.choice([1, 1, 2, 3]),
        batch_size=rng.choice([1, 4, 8]),
        prefix_cache=rng.random() < 0.9,
        state_slots=rng.choice([2, 5, 16, 60]) if is_recurrent else 0,
    )

    def guess(sequence):
        right = continued(sequence.salt, sequence.tokens, len(sequence.tokens) + 5)[-5:]
        return [token if rng.random() < 0.7 else 0 for token in right[: rng.randrange(6)]]

    propose = guess if seed % 3 == 0 else None
    multi_step = rng.choice([1, 5, 16]) if seed % 3 == 1 else 0
    texts, expected = [[0]], {}
    for _ in range(150):
        if rng.random() < 0.3:
            prompt = rng.choice(texts)[: rng.randrange(1, 40)]
            prompt += rng.choices(range(3), k=rng.choice([0, 1, 9]))
            salt, eos = rng.choice([b"", b"", b"lora"]), rng.choice([None, 2])
            sequence = simulation.add(prompt, rng.randrange(1, 16), salt, eos)
            if rng.random() < 0.3:
                simulation.unseen_eos.add(sequence)
            expected[sequence] = continued(sequence.salt, prompt, sequence.max_length, eos)
            texts.append(expected[sequence])
        if rng.random() < 0.05 and simulation.unfinished:
            cancelled = rng.choice(simulation.unfinished)
            simulation.remove(cancelled)
            del expected[cancelled]
        simulation.step(propose, multi_step)
    simulation.finish(propose=propose, multi_step=multi_step)
    assert all(sequence.tokens == tokens for sequence, tokens in expected.items())


@pytest.mark.parametrize("state_slots", [0, 16])
@pytest.mark.parametrize("seed", range(12))
def test_no_chunk_prefix_or_preemption_cuts_a_picture(seed, state_slots):
    rng = random.Random(seed)
    simulation = Simulation(
        pages=rng.choice([28, 40, 200]),
        windows=rng.choice([(), (3,), (6, 13)]),
        replicas=rng.choice([1, 1, 2]),
        state_slots=state_slots,
        longest_chunk=LONGEST_PICTURE,
    )
    pictures = [[bytes([length])] * length for length in (3, 9, CHUNK, 17, LONGEST_PICTURE)]
    expected = {}
    for _ in range(100):
        if rng.random() < 0.3:
            prompt = []
            for picture in rng.choices(pictures, k=rng.randrange(3)):
                prompt += [1] * rng.choice([1, 6]) + picture
            sequence = simulation.add(prompt := [*prompt, 2], rng.randrange(1, 24))
            expected[sequence] = continued(sequence.salt, prompt, sequence.max_length)
        simulation.step()
    simulation.finish()
    assert all(sequence.tokens == tokens for sequence, tokens in expected.items())


def test_a_picture_that_is_cached_only_in_part_is_computed_whole():
    simulation, prompt = Simulation(pages=8), [1, 1, *[b"cat"] * 14, 2]
    simulation.run_alone(prompt, 1)
    assert simulation.run_alone(prompt, 1).cached_tokens == 16
    simulation.run_alone([3] * 19, 1)  # which takes all but the first three pages
    assert simulation.run_alone(prompt, 1).cached_tokens == 2


def test_a_long_prompt_takes_turns_with_the_sequences_that_are_decoding():
    simulation = Simulation()
    simulation.add([1], 20)
    simulation.step()
    simulation.add([2] * 40, 1)
    simulation.finish()
    assert simulation.log[1:7] == [(1, 1), (16, 16), (1, 1), (16, 16), (1, 1), (8, 8)]


@pytest.mark.parametrize("state_slots", [0, 16])
@pytest.mark.parametrize(("prefix_cache", "tokens"), [(True, 33 + 1 + 1), (False, 3 * 33)])
def test_a_prefix_that_arrives_three_times_at_once_is_computed_once(
    prefix_cache, tokens, state_slots
):
    simulation = Simulation(prefix_cache=prefix_cache, state_slots=state_slots)
    for last in range(3):
        simulation.add([1] * 32 + [last], 1)
    simulation.finish()
    assert sum(count for _, count in simulation.log) == tokens


def test_a_prefix_is_reused_to_the_token_but_not_under_another_salt():
    simulation = Simulation()
    simulation.run_alone([1] * 10, 1)
    later = [simulation.run_alone([1] * 7 + [2], 1, salt=salt) for salt in (b"", b"lora")]
    assert [sequence.cached_tokens for sequence in later] == [7, 0]


def test_a_system_prompt_gets_a_snapshot_at_its_first_reuse_and_keeps_it():
    simulation = Simulation(state_slots=8)
    prompts = [[1] * 22 + [10 + number] * 15 for number in range(30)]
    cached = [simulation.run_alone(prompt, 5).cached_tokens for prompt in prompts]
    assert cached == [0, 0, *[20] * 28]


@pytest.mark.parametrize("multi_step", [0, 16])
@pytest.mark.parametrize("eos", [None, 2])
def test_a_next_turn_restarts_from_the_state_after_the_last_answer(multi_step, eos):
    simulation, text = Simulation(state_slots=4), [1] * 9
    for turn in range(6):
        sequence = simulation.run_alone([*text, 5, 6, 7], 12, multi_step, eos=eos)
        assert sequence.cached_tokens >= (len(text) - 1 if turn else 0)
        text = sequence.tokens


def test_a_next_turn_that_rewrites_the_answer_restarts_near_the_end_of_the_last_prompt():
    simulation = Simulation(state_slots=4)
    simulation.run_alone([1] * 23, 12)
    assert simulation.run_alone([1] * 23 + [9] * 20, 1).cached_tokens == 20


@pytest.mark.parametrize("state_slots", [0, 8])
def test_when_pages_run_out_the_newest_sequence_waits_and_is_computed_again(state_slots):
    simulation = Simulation(pages=8, state_slots=state_slots)
    older, newer = (simulation.add([first] * 4, 24) for first in (1, 2))
    while older in simulation.unfinished:
        simulation.step()
        assert older not in simulation.scheduler.waiting
    simulation.finish()
    assert simulation.scheduler.preemptions > 0
    assert newer.tokens == continued(newer.salt, [2] * 4, 28)


def test_a_sliding_layer_holds_only_a_window_of_a_long_text():
    simulation = Simulation(pages=100, windows=[6])
    sequence = simulation.add([1] * 300, 50)
    while simulation.unfinished:
        simulation.step()
        assert len(sequence.pages.get(6, ())) <= (6 + CHUNK) // PAGE + 2
