"""The three libraries behind one interface. Each is imported only in the process that runs it."""

import time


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

    def stream(self, prompt, count, **options):
        """The new tokens, and when the first and the last of them arrived."""
        options |= {"max_new_tokens": count, "temperature": 0, "eos_token_id": []}
        stream = self.generator.stream(prompt, **options)
        arrivals = [time.perf_counter() for _ in stream]
        return stream.completion.token_ids, arrivals[0], time.perf_counter()

    def generate(self, prompts, count, eos=()):
        results = self.batches.generate(prompts, max_new_tokens=count, eos_token_id=list(eos))
        return [result.token_ids for result in results]

    def bytes_read(self):
        """By a step: all weights, except a table that is only looked up in."""
        import jax

        unread = [] if self.model.lm_head is None else self.model.model.embed_tokens
        return sum(x.nbytes for x in jax.tree.leaves(self.model)) - sum(
            x.nbytes for x in jax.tree.leaves(unread)
        )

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
        sizes = llama_cpp.llama_context_params.from_buffer_copy(self.model.context_params)
        sizes.n_seq_max, sizes.n_ctx, sizes.n_batch = 8, 2048, 1024
        self.batches = llama_cpp.llama_init_from_model(self.model.model, sizes)
        self.batch = llama_cpp.llama_batch_init(sizes.n_batch, 0, 1)

    def stream(self, prompt, count):
        self.model.reset()
        tokens, arrivals = [], []
        for _ in range(count):
            self.model.eval(tokens[-1:] or prompt)
            tokens.append(self._likeliest(self.model.ctx, -1))
            arrivals.append(time.perf_counter())
        return tokens, arrivals[0], arrivals[-1]

    def generate(self, prompts, count):
        """Up to eight prompts together."""
        import llama_cpp

        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.batches), True)
        texts, batch = [list(prompt) for prompt in prompts], self.batch
        fed = [(row, at) for row, text in enumerate(texts) for at in range(len(text))]
        for _ in range(count):
            batch.n_tokens = len(fed)
            for i, (row, at) in enumerate(fed):
                batch.token[i], batch.pos[i], batch.seq_id[i][0] = texts[row][at], at, row
                batch.n_seq_id[i], batch.logits[i] = 1, at == len(texts[row]) - 1
            assert llama_cpp.llama_decode(self.batches, batch) == 0
            for i, (row, _) in enumerate(fed):
                texts[row] += [self._likeliest(self.batches, i)] if batch.logits[i] else []
            fed = [(row, len(text) - 1) for row, text in enumerate(texts)]
        return [text[-count:] for text in texts]

    def _likeliest(self, context, index):
        import llama_cpp
        import numpy as np

        logits = llama_cpp.llama_get_logits_ith(context, index)
        return int(np.ctypeslib.as_array(logits, [self.model.n_vocab()]).argmax())
