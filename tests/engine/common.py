"""Driving an engine, and watching what it compiles."""

from contextlib import contextmanager

import jax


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
