"""Serving a Llama: 64 uneven requests from 16 clients, each of which waits for its answer.

    python -m benchmarks.serving [--model NAME] [--weights int8] [--llama-server PATH]

Every side gets the same token ids, and must write the same number of tokens greedily. Each has a
process of its own, and they take turns. Questions differ between rounds, so that only the system
message is ever cached.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache

import numpy as np

from benchmarks.engines import precision
from benchmarks.speed import SMOL, load_tokenizer, new_process, questions, spread

CLIENTS, CACHE_TOKENS = 16, 8192


def requests_of(folder, round):
    """Each is a prompt, and the length of its answer."""
    draw, tokenizer = random.Random(0), load_tokenizer(folder)
    texts = [f"{round}.{number} {text}" for number, text in enumerate(questions())]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [(prompt, draw.choice([4, 8, 16, 32, 64, 128])) for prompt in prompts]


def closed_loop(requests, add, poll):
    """For each request, when it was sent and when each token came. `poll` gives those of ids."""
    waiting, times, left = deque(requests), {}, {}
    while waiting or left:
        while waiting and len(left) < CLIENTS:
            start, (prompt, count) = time.perf_counter(), waiting.popleft()
            id = add(prompt, count)
            times[id], left[id] = [start], count
        for id in poll():
            times[id].append(time.perf_counter())
            if len(times[id]) > left[id]:
                del left[id]
    return list(times.values())


class Engine:
    def __init__(self, folder, weights, **options):
        import jaxmodels as jm

        model = jm.load(folder, **precision(weights), progress=False)
        self.engine = jm.Engine(
            model, jm.load_tokenizer(folder), cache_tokens=CACHE_TOKENS, **options
        )
        if options["prefix_cache"]:  # the other one runs only a few of the programs
            self.engine.compile()

    def run(self, requests):
        def add(prompt, count):
            return self.engine.add(prompt, max_new_tokens=count, eos_token_id=[])

        return closed_loop(
            requests, add, lambda: [each.id for each in self.engine.step() for _ in each.token_ids]
        )


class Transformers:
    def __init__(self, folder, weights):
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=weights)
        sizes = {"page_size": 32, "num_blocks": CACHE_TOKENS // 32, "max_batch_tokens": 256}
        self.manager = model.init_continuous_batching(
            generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
        )

    def run(self, requests):
        seen = {}

        def add(prompt, count):
            return self.manager.add_request(prompt, max_new_tokens=count, streaming=True)

        def poll():
            result = self.manager.get_result(timeout=300)
            assert result.error is None, result.error
            before, seen[id] = seen.get(id := result.request_id, 0), len(result.generated_tokens)
            return [id] * (seen[id] - before)

        self.manager.start()  # its thread would take time from the others
        try:
            return closed_loop(requests, add, poll)
        finally:
            self.manager.stop()


@cache
def side(name, folder, weights):
    if name == "transformers":
        return Transformers(folder, weights)
    return Engine(folder, weights, prefix_cache=name == "engine")


def run_in_process(name, folder, weights, requests):
    return side(name, folder, weights).run(requests)


class Http:
    """A server that is asked through bare sockets, since a client library would take its cores."""

    def __init__(self, stack, command, route="health"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(
            subprocess.Popen([*command, "--port", str(self.port)], **quiet)
        )
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{self.port}/{route}"
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(url) as reply:
                if b"jaxmodels_compiling 1" not in reply.read():
                    return
            time.sleep(0.5)
        raise RuntimeError(f"{command} didn't start")

    def run(self, requests):
        async def clients():
            waiting = deque(requests)

            async def client():
                return [await self._ask(*waiting.popleft()) for _ in iter(waiting.__len__, 0)]

            return await asyncio.gather(*(client() for _ in range(CLIENTS)))

        return [times for own in asyncio.run(clients()) for times in own]

    async def _ask(self, prompt, count):
        options = {"temperature": 0, "ignore_eos": True, "stream": True}
        body = json.dumps({"prompt": prompt, "max_tokens": count} | options)
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        times = [time.perf_counter()]
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        while not (line := await reader.readline()).startswith(b"data: [DONE]"):
            assert line, "the stream broke off"
            assert b'{"error"' not in line, line
            times += [time.perf_counter()] * line.startswith(b"data: ")
        writer.close()
        return times[: 1 + count]


def figures(requests, times):
    seconds = max(own[-1] for own in times) - min(own[0] for own in times)
    waits = [own[1] - own[0] for own in times], np.concatenate([np.diff(own[1:]) for own in times])
    percentiles = (1000 * x for each in waits for x in np.percentile(each, [50, 99]))
    return [sum(count for _, count in requests) / seconds, *percentiles]


def first_token_times(engines, folder, weights, rounds):
    """After a prefix of 1,000 tokens that an earlier request had too."""
    prefix, found = [3 + 37 * i % 997 for i in range(1000)], {name: [] for name in engines}
    for round in range(1 + rounds):
        for name, process in engines.items():
            request = [(prefix + [5 + round] * 20, 1)]
            ((start, first),) = process.submit(
                run_in_process, name, folder, weights, request
            ).result()
            found[name].append(1000 * (first - start))
    return (times[1:] for times in found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument(
        "--weights", default="float32", choices=["float32", "bfloat16", "int8", "int4"]
    )
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's, built for this CPU")
    parser.add_argument("--skip", nargs="*", default=[], choices=["http", "transformers", "prefix"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    from huggingface_hub import snapshot_download

    folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    weights = args.weights
    with ExitStack() as stack:
        processes = {}

        def in_process(name):
            process = processes[name] = stack.enter_context(new_process())
            return lambda work: process.submit(run_in_process, name, folder, weights, work).result()

        sides = {"jm.Engine": in_process("engine")}
        if "http" not in args.skip:
            width = "--quantize" if "int" in weights else "--dtype"
            command = [sys.executable, "-m", "jaxmodels", "serve", folder, width, weights]
            sides["jaxmodels serve"] = Http(
                stack, [*command, f"--cache-tokens={CACHE_TOKENS}"], "metrics"
            ).run
        if "transformers" not in args.skip and "int" not in weights:
            sides["transformers' continuous batching"] = in_process("transformers")
        if args.llama_server:
            from benchmarks.gguf_file import write_gguf

            write_gguf(
                folder,
                file := stack.enter_context(tempfile.TemporaryDirectory()) + "/a.gguf",
                weights,
            )
            sizes = ["-np", CLIENTS, "-c", CACHE_TOKENS, "-t", os.cpu_count()]
            sides["llama.cpp's server"] = Http(
                stack, [args.llama_server, "-m", file, *map(str, sizes)]
            ).run

        results = {name: [] for name in sides}
        for run in sides.values():
            run([(prompt, 4) for prompt, _ in requests_of(folder, "warm")[:CLIENTS]])
        for round in range(args.rounds):
            for name, run in sides.items():
                results[name].append(figures(work := requests_of(folder, round), run(work)))
        print("| | tokens a second | engine over it | first token, ms | 99% | between, ms | 99% |")
        print("| --- " * 7 + "|", flush=True)
        for name, rounds in results.items():
            speeds, *waits = zip(*rounds, strict=True)
            ratios = [
                own[0] / speed for own, speed in zip(results["jm.Engine"], speeds, strict=True)
            ]
            cells = [
                spread(speeds),
                spread(ratios, 2),
                *(f"{statistics.median(w):,.0f}" for w in waits),
            ]
            print(f"| {name} | {' | '.join(cells)} |")
        if "prefix" not in args.skip:
            in_process("no prefix cache")
            engines = {name: processes[name] for name in ("engine", "no prefix cache")}
            cached, whole = first_token_times(engines, folder, weights, args.rounds)
            ratios = [b / a for a, b in zip(cached, whole, strict=True)]
            print(
                f"\nAfter a shared prefix, the first token takes {spread(cached)} ms. Without the "
                f"prefix cache it takes {spread(whole)}, or {spread(ratios, 1)} times as long."
            )


if __name__ == "__main__":
    main()
