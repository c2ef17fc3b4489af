"""The three libraries behind one interface. Each is imported only in the process that runs it."""

import time
from functools import cached_property


def precision(weights):
    """Arguments of `jm.load`. Quantized weights compute in the dtype that the commands choose."""
    from jaxmodels.kernels.dispatch import platform_of
    from jaxmodels.sharding.layout import Layout

    if "int" not in weights:
        return {"dtype": weights}
    return {"dtype": platform_of(Layout(None)).fastest_dtype(0)[0], "quantize": weights}


class Ours:
    def __init__(self, folder, weights, tp=1, **options):
        import jaxmodels as jm

        jm.emulate_devices(tp)
        mesh = jm.make_mesh(tp=tp) if tp > 1 else None
        self.model = jm.load(folder, mesh=mesh, **precision(weights), **options)
        self.generator = jm.Generator(self.model, jm.load_tokenizer(folder))
        self.batches = jm.Generator(self.model, batch_size=8)
        self.engine = None

    def stream(self, prompt, count, **options):
        """The new tokens, and when the first and the last of them arrived."""
        options |= {"max_new_tokens": count, "temperature": 0, "eos_token_id": []}
        stream = self.generator.stream(prompt, **options)
        arrivals = [time.perf_counter() for _ in stream]
        return stream.completion.token_ids, arrivals[0], time.perf_counter()

    def go_on(self, prompt, count):
        """As `stream`, but a prompt that is given again is cached."""
        import jaxmodels as jm

        self.engine = self.engine or jm.Engine(self.model, cache_tokens=2 * len(prompt))
        self.engine.add(prompt, max_new_tokens=count, temperature=0, eos_token_id=[])
        tokens, arrivals = [], []
        while self.engine.is_busy:
            for update in self.engine.step():
                tokens += update.token_ids
                arrivals += [time.perf_counter()] * len(update.token_ids)
        return tokens, arrivals

    def generate(self, prompts, count, eos=()):
        results = self.batches.generate(prompts, max_new_tokens=count, eos_token_id=list(eos))
        return [result.token_ids for result in results]

    def bytes_read(self):
        """By a step: all weights but unchosen experts, and a table that is only looked up in."""
        import jax

        from jaxmodels.layers.experts import Experts
        from jaxmodels.sharding.parameters import find_nodes

        def size(tree):
            return sum(x.nbytes for x in jax.tree.leaves(tree))

        unread = [] if self.model.lm_head is None else self.model.model.embed_tokens
        experts = find_nodes(self.model, Experts).values()
        unchosen = sum(size(each) * (1 - each.top_k / each.count) for each in experts)
        return round(size(self.model) - size(unread) - unchosen)

    def bandwidth(self, size):
        """Bytes a second, by the better of a sum and a matrix-vector product."""
        import jax
        import jax.numpy as jnp

        matrix, times = jnp.ones((size // 4096, 1024)), []
        for read in map(jax.jit, [jnp.sum, lambda matrix: matrix @ matrix[0]]):
            for _ in range(4):
                start = time.perf_counter()
                jax.block_until_ready([read(matrix) for _ in range(3)])
                times.append((time.perf_counter() - start) / 3)
        return matrix.nbytes / min(times)


class Transformers:
    def __init__(self, folder, weights, compiled=False):
        import torch
        import transformers

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        auto = transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=weights).to(self.device)
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        # On a GPU, a static cache makes `generate` compile its step.
        self.options = {"cache_implementation": "static"} if compiled else {}

    def stream(self, prompt, count):
        self.arrivals = []
        (tokens,) = self.generate([prompt], count, streamer=self)
        return tokens, self.arrivals[1], self.arrivals[-1]  # the first to arrive is the prompt

    def put(self, tokens):
        self.arrivals.append(time.perf_counter())

    def end(self):
        pass

    def generate(self, prompts, count, eos=(), **options):
        """In batches of eight, sorted by length so that they hold little padding."""
        import torch

        results, order = {}, sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
        options |= {"max_new_tokens": count, "eos_token_id": list(eos) or None, **self.options}
        for batch in (order[at : at + 8] for at in range(0, len(order), 8)):
            width = len(prompts[batch[-1]])
            rows = [[-1] * (width - len(prompts[i])) + prompts[i] for i in batch]
            ids = torch.tensor(rows, device=self.device)
            output = self.model.generate(ids.clip(0), attention_mask=(ids >= 0).long(), **options)
            for index, row in zip(batch, output[:, width:].tolist(), strict=True):
                end = next((at + 1 for at, token in enumerate(row) if token in eos), len(row))
                results[index] = row[:end]
        return [results[index] for index in range(len(prompts))]


class LlamaCpp:
    def __init__(self, folder, weights):
        import os
        import tempfile

        import llama_cpp

        from benchmarks.gguf_file import write_gguf

        threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(folder, path := f"{scratch}/model.gguf", weights)
            self.model = llama_cpp.Llama(path, n_ctx=512, use_mmap=False, verbose=False, **threads)
        self.batch, self.has_cached = llama_cpp.llama_batch_init(4096, 0, 1), False

    # Its flash attention is the faster for a batch, and the slower for one long text.
    @cached_property
    def batches(self):
        return self._context(8, 2048, flash_attention=True)

    @cached_property
    def long(self):
        return self._context(1, 4096, flash_attention=False)

    def stream(self, prompt, count):
        tokens, arrivals = self._decode(self.model.ctx, [prompt], count)
        return tokens[0], arrivals[0], arrivals[-1]

    def go_on(self, prompt, count):
        cached, self.has_cached = self.has_cached * (len(prompt) - 1), True
        tokens, arrivals = self._decode(self.long, [prompt], count, cached)
        return tokens[0], arrivals

    def generate(self, prompts, count):
        """Up to eight prompts together."""
        return self._decode(self.batches, prompts, count)[0]

    def _decode(self, context, prompts, count, cached=0):
        import llama_cpp

        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), -1, cached, -1)
        texts, batch, arrivals = [list(prompt) for prompt in prompts], self.batch, []
        fed = [(row, at) for row, text in enumerate(texts) for at in range(cached, len(text))]
        for _ in range(count):
            batch.n_tokens = len(fed)
            for i, (row, at) in enumerate(fed):
                batch.token[i], batch.pos[i], batch.seq_id[i][0] = texts[row][at], at, row
                batch.n_seq_id[i], batch.logits[i] = 1, at == len(texts[row]) - 1
            assert llama_cpp.llama_decode(context, batch) == 0
            for i, (row, _) in enumerate(fed):
                texts[row] += [self._likeliest(context, i)] if batch.logits[i] else []
            fed = [(row, len(text) - 1) for row, text in enumerate(texts)]
            arrivals.append(time.perf_counter())
        return [text[-count:] for text in texts], arrivals

    def _context(self, rows, tokens, flash_attention):
        import llama_cpp

        sizes = llama_cpp.llama_context_params.from_buffer_copy(self.model.context_params)
        sizes.n_seq_max, sizes.n_ctx, sizes.n_batch = rows, tokens, tokens
        sizes.flash_attn_type = int(flash_attention)
        return llama_cpp.llama_init_from_model(self.model.model, sizes)

    def _likeliest(self, context, index):
        import llama_cpp
        import numpy as np

        logits = llama_cpp.llama_get_logits_ith(context, index)
        return int(np.ctypeslib.as_array(logits, [self.model.n_vocab()]).argmax())
