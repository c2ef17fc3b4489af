import jax
import jax.numpy as jnp
import numpy as np

import jaxmodels as jm
from tests.common import assert_close, seeded_llama


def test_the_gate_has_the_derivatives_of_its_formula():
    model = seeded_llama()
    layer, weights = model.model.layers[0].mlp, model.state_dict()
    gate, up, down = (
        weights[f"model.layers.0.mlp.{n}_proj.weight"] for n in ("gate", "up", "down")
    )
    x, direction = np.float32(np.random.default_rng(0).normal(size=(2, 2, 3, len(down))))

    def derivatives(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x)).sum())
        first, second = (jax.jvp(each, (x,), (direction,))[1] for each in (function, gradient))
        return first, second, jax.vmap(gradient)(np.stack([x, direction]))

    found = jax.jit(lambda: derivatives(layer))()
    expected = jax.jit(
        lambda: derivatives(lambda x: (jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    )()
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_lora_saves_only_gate_and_up_and_their_product_for_the_backward_pass():
    tokens, inner = 96, 2048

    def memory(layers):
        sizes = {"hidden_size": 16, "num_attention_heads": 1, "vocab_size": 8}
        config = jm.LlamaConfig(**sizes, intermediate_size=inner, num_hidden_layers=layers)
        model, ids = jm.add_lora(jm.LlamaForCausalLM(config, rngs=None)), np.zeros((1, tokens), int)
        step = jax.jit(jax.grad(lambda model: jnp.sin(model(ids).logits).sum()))
        return step.lower(model).compile().memory_analysis().temp_size_in_bytes

    assert (memory(4) - memory(2)) / 2 < 3.5 * tokens * inner * 4
