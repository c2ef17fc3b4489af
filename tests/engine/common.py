"""Driving an engine, and watching what it compiles."""

from contextlib import contextmanager

import jax

from jaxmodels.engine.engine import Engine
from jaxmodels.engine.resizing_engine import ResizingEngine
from jaxmodels.engine.schedule import StepShapes


def finish(engine):
    """The last update of each request, by id. Its earlier ones must add up to it."""
    updates = {}
    while engine.is_busy:
        for update in engine.step():
            updates.setdefault(update.id, []).append(update)
    for *earlier, last in updates.values():
        assert last.is_last
        assert not any(update.is_last for update in earlier)
        if last.completion and earlier:
            ids = [id for update in (*earlier, last) for id in update.token_ids]
            assert ids == last.completion.token_ids[-len(ids) :]
    assert engine.load.free_pages == engine.load.pages
    return {id: of_request[-1] for id, of_request in updates.items()}


def answers(engine, prompts, **options):
    ids = [engine.add(prompt, **options) for prompt in prompts]
    updates = finish(engine)
    for id in ids:
        if updates[id].error is not None:
            raise updates[id].error
    return [updates[id].completion for id in ids]


def tokens(completions):
    return [completion.token_ids for completion in completions]


@contextmanager
def compilations():
    names = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def few_step_shapes(engine, model):
    """In place of an engine's `_step_shapes`, so that it compiles three programs and not twenty."""
    prefills = [(8, 32)]
    if model.layout.shards("stage") > 1:  # a pipeline cuts a single row in another way
        prefills.append((1, 32))
    return StepShapes.of(prefills, [max(8, engine._batch_per_replica)])


def compile_few_programs(patch):
    """For engines and generators that are made while `patch`, a `MonkeyPatch`, lasts."""
    for cls in (Engine, ResizingEngine):
        patch.setattr(cls, "_step_shapes", few_step_shapes)
    patch.setattr("jaxmodels.engine.engine._max_multi_step", lambda model: 0)
