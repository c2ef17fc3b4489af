"""The gated delta rule (Yang et al., 2024). Layers call `dispatch.delta_rule`.

Each head keeps a matrix that maps keys to values. A token decays it, corrects what it recalls for
the token's key, and then reads it with the token's query:

    state = decay * state
    correction = strength * (value - key @ state)
    state = state + outer(key, correction)
    output = query @ state / sqrt(key_dim)

Queries and keys are first scaled to a length of one.
"""
