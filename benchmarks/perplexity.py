"""What quantization costs a Llama in perplexity, beside llama.cpp's formats.

    python -m benchmarks.perplexity BOOK.txt      after scripts/benchmark has installed llama.cpp

llama.cpp's rows are the weights that it writes. They run in our float32 model, so
they are spared the rounding of activations that llama.cpp adds. Ours are scored both ways.
"""

import argparse
import re
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import gguf
import jax
import llama_cpp
import torch
import transformers
from huggingface_hub import snapshot_download

import jaxmodels as jm
from benchmarks.gguf_file import write_gguf
from benchmarks.speed import SMOL


def rounded_by_us(name, wanted):
    """Each kind's name, its model, and the bytes of its weights."""
    for kind in (None, *filter(wanted, ["int8", "int4", "w4a16"])):
        model = jm.load(name, dtype="float32", quantize=kind, progress=False)
        yield kind or "float32", model, size_of(model)
    for kind in ("int4", "w4a16"):
        if wanted(f"{kind}, exported"):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                jm.export(name, folder, dtype="float32", quantize=kind)
                print(f"Exporting took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
                model = jm.load(folder, progress=False)
            yield f"{kind}, exported", model, size_of(model)


def size_of(model):
    return sum(array.nbytes for array in jax.tree.leaves(model))


def rounded_by_llama_cpp(name, wanted):
    source = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(source, plain := Path(folder, "plain.gguf"), "float32")
        for kind in filter(wanted, ["Q8_0", "Q4_K_M", "Q4_0"]):
            rounded = Path(folder, f"{kind}.gguf")
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            assert llama_cpp.llama_model_quantize(bytes(plain), bytes(rounded), options) == 0
            yield kind, *read_gguf(rounded, source)


def read_gguf(path, source):
    """A model with the values that the file's codes stand for, and the bytes of those."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, tensors = model.config, {each.name: each for each in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = tensors[names.get_name(name, try_suffixes=[".weight"])]
        values = gguf.dequantize(stored.data, stored.tensor_type)
        if "q_proj" in name or "k_proj" in name:  # back from neighbours to halves
            values = values.reshape(-1, config.head_dim // 2, 2, config.hidden_size).swapaxes(1, 2)
        weight.data = torch.tensor(values.reshape(weight.shape))
    return jm.load(model, progress=False), sum(each.n_bytes for each in tensors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("book", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--only", default="", metavar="REGEX", help="the kinds of weights to try")
    parser.add_argument("--characters", type=int, default=24_000)
    args = parser.parse_args()
    paragraphs = re.split(r"\n\s*\n", args.book.read_text(errors="replace"))
    text = "\n\n".join(" ".join(each.split()) for each in paragraphs).strip()[: args.characters]
    tokenizer, baseline = jm.load_tokenizer(args.model), None
    chosen = args.model, re.compile(args.only).search
    models = chain(rounded_by_us(*chosen), rounded_by_llama_cpp(*chosen))

    def scored(model):
        return jm.score(model, tokenizer, text, max_length=512, stride=511, progress=False)[0]

    print("| weights | bits a weight | perplexity | rise | with rounded activations | tokens |")
    print("| --- " * 6 + "|")
    for kind, model, size in models:
        with jm.exact_activations():
            score = scored(model)
        baseline = baseline or score.perplexity
        bits = 8 * size / model.num_parameters()
        rise = f"{score.perplexity / baseline - 1:+.1%}"
        rounded = f"{scored(model).perplexity:.2f}" if re.match("int|w4", kind) else ""
        cells = f"{bits:.2f} | {score.perplexity:.2f} | {rise} | {rounded} | {len(score.token_ids)}"
        print(f"| {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
