"""MAGMA at full size, from a made-up checkpoint to a caption. Linux only.

    python -m benchmarks.magma

It needs 13 GiB of disk and 16 GiB of memory. The file has the published one's names, shapes and
dtype, with random values, so the caption is nonsense. Each step runs in its own process, and the
peak is the kernel's high-water mark for the one that loads and captions, runtime included.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import jaxmodels as jm
from benchmarks.load_memory import GIB, resident

SETTINGS = """{
    encoder_name: 'clip_resnet_large',
    adapter_config: {"mlp": {"adapter_type": "normal", "downsample_factor": 4}},
    use_image_embed_layernorm: true,
    image_size: 384,
}"""


def write_checkpoint(folder):
    import torch

    from tests.magma_reference import buffers, clip_resnet

    width, noise = 4096, (0.01 * torch.randn(2**20 + 7)).half()
    block = {f"attn.attention.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    block |= {"mlp.0.c_fc": (4 * width, width), "mlp.0.c_proj": (width, 4 * width)}
    block |= {"mlp.1.adapter.0": (1024, width), "mlp.1.adapter.2": (width, 1024), "ln_1": (width,)}
    shapes = {f"lm.transformer.h.{i}.{name}": s for i in range(28) for name, s in block.items()}
    shapes |= {"lm.transformer.wte": (50258, width), "lm.transformer.ln_f": (width,)}
    shapes |= {"lm.lm_head": (50400, width)}
    shapes |= {"image_prefix.proj": (width, 3072), "image_prefix.ln": (width,)}
    state = {}
    for name, shape in shapes.items():
        values = torch.from_numpy(np.resize(noise.numpy(), shape))
        state[f"{name}.weight"] = values + 1 if len(shape) == 1 else values
        if not name.endswith(("_proj", "wte")) or name.endswith("c_proj"):
            state[f"{name}.bias"] = noise[: shape[0]].clone()
    resnet = clip_resnet((6, 8, 18, 8), 96).half().state_dict()
    state |= {f"image_prefix.enc.{name}": tensor for name, tensor in resnet.items()}
    state |= buffers(state) | {"word_embedding.weight": state["lm.transformer.wte.weight"]}
    state |= {name.replace("lm.transformer.h.", "transformer."): t for name, t in state.items()}
    torch.save({"module": state, "optimizer": None}, folder / "mp_rank_00_model_states.pt")
    (folder / "magma.yml").write_text(SETTINGS)
    print(f"wrote {len(state)} names")


def measure(folder, tp):
    jm.emulate_devices(tp)
    file, start = folder / "mp_rank_00_model_states.pt", time.perf_counter()
    model = jm.load_magma(file, folder / "magma.yml", mesh=jm.make_mesh(tp=tp), progress=False)
    print(f"load: {time.perf_counter() - start:.0f} s")
    picture = Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50)
    generator, prompt = jm.Generator(model), [picture, [32, 4286, 286]]  # "A picture of"

    def seconds(tokens):
        start = time.perf_counter()
        generator.generate(prompt, max_new_tokens=tokens, eos_token_id=[], seed=0)
        return time.perf_counter() - start

    print(f"first caption of 2 tokens, with compilation: {seconds(2):.0f} s")
    first = seconds(1)
    print(f"picture to first token: {first:.1f} s")
    print(f"decoding: {30 / (seconds(31) - first):.2f} tokens a second")
    weights, peak = file.stat().st_size, resident("VmHWM")
    placed = sum(s.data.nbytes for a in jax.tree.leaves(model) for s in a.addressable_shards)
    print(f"weights: {weights / GIB:.2f} GiB in the file, {placed / GIB:.2f} on {tp} devices")
    print(f"peak: {peak / GIB:.2f} GiB, {peak / weights:.2f} times the file")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp", type=int, default=4)
    parser.add_argument("--step", choices=["write", "measure"], help="only this, in --folder")
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.step == "write":
        write_checkpoint(args.folder)
    elif args.step == "measure":
        measure(args.folder, args.tp)
    else:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            for step in ("write", "measure"):
                flags = [f"--step={step}", f"--folder={folder}", f"--tp={args.tp}"]
                subprocess.run([sys.executable, "-m", __spec__.name, *flags], check=True)


if __name__ == "__main__":
    main()
