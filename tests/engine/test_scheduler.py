"""The scheduler and the cache's bookkeeping, with a dict for a device and a hash for a model."""

import random

import pytest

from jaxmodels.engine.kv_memory import KvMemory, Sequence, window_pages
from jaxmodels.engine.scheduler import Scheduler

PAGE, CHUNK = 4, 16


def next_token(salt, tokens):
    return hash((len(salt), *tokens)) % 3  # few, so that texts often begin alike


def continued(salt, prompt, end):
    tokens = list(prompt)
    while len(tokens) < end:
        tokens.append(next_token(salt, tokens))
    return tokens


class Simulation:
    """A slot holds all the tokens up to its own, as a real key depends on all of them."""

    def __init__(self, pages=100, windows=(), copies=1, slots=4, prefix_cache=True):
        sizes = {0: pages} | {w: min(pages, 2 * window_pages(w, CHUNK, PAGE)) for w in windows}
        memories = [KvMemory(sizes, PAGE, prefix_cache=prefix_cache) for _ in range(copies)]
        self.scheduler = Scheduler(memories, slots, [(1, 8), (1, 16), (2, 8)], [1, 2, 8])
        self.device, self.unread, self.log, self.active = {}, [], [], []

    def add(self, prompt, count, salt=b""):
        self.scheduler.add(sequence := Sequence(list(prompt), len(prompt) + count, salt))
        self.active.append(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.active.remove(sequence)
        sequence.pending = 0

    def step(self, draft=None, burst=0):
        if draft or burst:
            self.read()
        burst *= len(self.scheduler.due) == len(self.scheduler.memories) == 1
        step = self.scheduler.next_step(draft or (lambda sequence: []), burst)
        chosen = [] if step is None else self.run(step)
        self.read()
        self.unread = chosen

    def finish(self, **options):
        for _ in range(5000):
            if self.active:
                self.step(**options)
        assert not self.active
        pools = [pool for memory in self.scheduler.memories for pool in memory.pools.values()]
        assert all(pool.free == pool.size for pool in pools)

    def read(self):
        for span, token in self.unread:
            if span.is_awaited:
                span.sequence.append(token)
                if len(span.sequence.tokens) == span.sequence.end:
                    self.remove(span.sequence)
        self.unread = []

    def run(self, step):
        for copy, (sources, targets) in step.copies:
            for window, offset in ((w, offset) for w in sources for offset in range(PAGE)):
                held = self.device.get((copy, window, sources[window], offset))
                self.device[copy, window, targets[window], offset] = held
        per_copy = len(step.rows) // len(self.scheduler.memories)
        rows = [(number // per_copy, span) for number, span in enumerate(step.rows) if span]
        self.log.append((step.width, sum(span.stop - span.start for _, span in rows)))
        if not step.is_burst:
            return self.forward(rows)
        chosen = []
        for row in rows:
            chosen += self.forward([row], [token for _, token in chosen])
        return chosen

    def forward(self, rows, just_chosen=()):
        for is_reading in (False, True):
            for copy, (sequence, start, stop) in rows:
                tokens = self.fed(sequence, just_chosen)
                for window, pages in sequence.pages.items():
                    oldest = max(start - window + 1, 0) if window else 0
                    for at in range(oldest if is_reading else start, stop):
                        index = at // PAGE - sequence.first_page[window]
                        assert index >= 0
                        slot = copy, window, pages[index], at % PAGE
                        if is_reading:
                            assert self.device[slot] == (sequence.salt, tokens[: at + 1])
                        self.device[slot] = sequence.salt, tokens[: at + 1]
        texts = [(span, self.fed(span.sequence, just_chosen)[: span.stop]) for _, span in rows]
        return [(span, next_token(span.sequence.salt, text)) for span, text in texts]

    def fed(self, sequence, just_chosen):
        pending = [t for span, t in self.unread if span.sequence is sequence and span.is_awaited]
        return sequence.tokens + pending + sequence.drafts + list(just_chosen)


@pytest.mark.parametrize("seed", range(60))
def test_every_row_reads_its_own_tokens_and_every_page_comes_back(seed):
    rng = random.Random(seed)
    windows, pages = rng.choice([(), (), (3,), (6, 13)]), rng.choice([16, 20, 40, 200])
    simulation = Simulation(pages, windows, rng.choice([1, 1, 2, 3]), rng.choice([1, 4, 8]))

    def guess(sequence):
        right = continued(sequence.salt, sequence.tokens, len(sequence.tokens) + 5)[-5:]
        return [token if rng.random() < 0.7 else 0 for token in right[: rng.randrange(6)]]

    draft, texts, expected = guess if seed % 3 == 0 else None, [[0]], {}
    burst = rng.choice([1, 5, 16]) if seed % 3 == 1 else 0
    for _ in range(150):
        if rng.random() < 0.3:
            prompt = rng.choice(texts)[: rng.randrange(1, 40)]
            prompt += rng.choices(range(3), k=rng.choice([0, 1, 9]))
            sequence = simulation.add(prompt, rng.randrange(1, 16), rng.choice([b"", b"", b"lora"]))
            expected[sequence] = continued(sequence.salt, prompt, sequence.end)
            texts.append(expected[sequence])
        if rng.random() < 0.05 and simulation.active:
            simulation.remove(cancelled := rng.choice(simulation.active))
            del expected[cancelled]
        simulation.step(draft, burst)
    simulation.finish(draft=draft, burst=burst)
    assert all(sequence.tokens == tokens for sequence, tokens in expected.items())


def test_a_long_prompt_takes_turns_with_the_sequences_that_are_decoding():
    simulation = Simulation()
    simulation.add([1], 20)
    simulation.step()
    simulation.add([2] * 40, 1)
    simulation.finish()
    assert simulation.log[1:7] == [(1, 1), (16, 16), (1, 1), (16, 16), (1, 1), (8, 8)]


@pytest.mark.parametrize(("prefix_cache", "tokens"), [(True, 33 + 1 + 1), (False, 3 * 33)])
def test_a_prefix_that_arrives_three_times_at_once_is_computed_once(prefix_cache, tokens):
    simulation = Simulation(prefix_cache=prefix_cache)
    for last in range(3):
        simulation.add([1] * 32 + [last], 1)
    simulation.finish()
    assert sum(count for _, count in simulation.log) == tokens


def test_a_prefix_is_reused_to_the_token_but_not_under_another_salt():
    simulation = Simulation()
    simulation.add([1] * 10, 1)
    simulation.finish()
    later = [simulation.add([1] * 7 + [2], 1, salt) for salt in (b"", b"lora")]
    simulation.finish()
    assert [sequence.cached for sequence in later] == [7, 0]


def test_when_pages_run_out_the_newest_sequence_waits_and_is_computed_again():
    simulation = Simulation(pages=8)
    older, newer = (simulation.add([first] * 4, 24) for first in (1, 2))
    while older in simulation.active:
        simulation.step()
        assert older not in simulation.scheduler.waiting
    simulation.finish()
    assert simulation.scheduler.preemptions > 0
    assert newer.tokens == continued(b"", [2] * 4, 28)


def test_a_sliding_layer_holds_only_a_window_of_a_long_text():
    simulation = Simulation(pages=100, windows=[6])
    sequence = simulation.add([1] * 300, 50)
    while simulation.active:
        simulation.step()
        assert len(sequence.pages.get(6, ())) <= (6 + CHUNK) // PAGE + 2
