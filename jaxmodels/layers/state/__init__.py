"""What layers remember of earlier tokens, and the caches that hold it.

A layer declares its state as it declares a parameter, by named axes and a lifetime:

- `TokenState` keeps something for each token, as attention keeps keys and values.
- `SequenceState` keeps one array for the whole sequence, as a recurrence or a convolution does.
- `SourceState` keeps the keys and values of an encoder's tokens, which are written once.
- `SharedTokenState` keeps nothing, and reads an earlier layer's `TokenState`.

Each that keeps anything gives a `StateSpec`. Caches, the engine's pool, their shardings and plans
are all derived from those specs, and know nothing else about a model's layers.

    specs.py                        the shapes of one state's arrays, which are its *entry*
    base.py                         `State`, and `BlockCache`: the entries that one block is handed
    per_token.py, per_sequence.py   how a layer reads and writes its entry
    cache.py                        `Cache`: all the entries, with a row for each row of the batch
    paged.py                        `Pool`: the same for the engine, shared among its requests
"""
