"""Quantized checkpoints, written in NumPy from each format's description.

A packer takes a generator and (outputs, inputs). It returns a module's tensors, with random codes,
and the float32 weight that they stand for.
"""

import copy
import json
import zlib

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from scipy.stats import norm


def words(numbers, bits):
    """Along the last axis, from the lowest bits of an int32 up."""
    fields = numbers.reshape(*numbers.shape[:-1], -1, 32 // bits).astype(np.uint32)
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view("i4")


def _affine(rng, shape, bits, index, lowest_zero):
    groups = index.max() + 1
    codes = rng.integers(0, 2**bits, shape[::-1])
    zeros = rng.integers(lowest_zero, 2**bits, (groups, shape[0]))
    return codes, zeros, np.float16(rng.uniform(0.1, 0.4, zeros.shape) / 2**bits)


def gptq(bits=4, group_size=32, sym=False, desc_act=False, lowest_zero=0, seed=None, **config):
    def packer(rng, shape):
        index = np.arange(shape[1]) // (shape[1] if group_size == -1 else group_size)
        if desc_act:  # layers that take the same inputs get the same order
            index = (rng if seed else np.random.default_rng(0)).permutation(index)
        codes, zeros, scales = _affine(rng, shape, bits, index, lowest_zero)
        if sym:
            zeros[:] = 2 ** (bits - 1)
        offset = 0 if config.get("checkpoint_format") == "gptq_v2" else 1
        tensors = {
            "qweight": words(codes.T, bits).T,
            "qzeros": words(zeros, bits) - words(np.full_like(zeros, offset), bits),
            "scales": scales,
            "g_idx": np.int32(index),
        }
        return tensors, (np.float32(codes - zeros[index]) * scales[index]).T

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return packer, {"quant_method": "gptq"} | settings | config


def awq(group_size=32):
    def packed(numbers):
        shuffled = numbers.reshape(len(numbers), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return words(shuffled.reshape(numbers.shape), 4)

    def packer(rng, shape):
        index = np.arange(shape[1]) // group_size
        codes, zeros, scales = _affine(rng, shape, 4, index, 0)
        tensors = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}
        return tensors, (np.float32(codes - zeros[index]) * scales[index]).T

    return packer, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}


def normal_floats():
    """As appendix E of the QLoRA paper derives them."""
    end = 0.9677083
    sides = -norm.ppf(np.linspace(end, 0.5, 8)[:-1]), norm.ppf(np.linspace(0.5, end, 9))
    return np.float32(np.concatenate(sides) / sides[1][-1])


def nf4(nested=True):
    def packer(rng, shape):
        count, levels = shape[0] * shape[1], normal_floats()
        codes, blocks = rng.integers(0, 16, count + count % 2, np.uint8), -(-count // 64)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": shape}
        tensors = {"weight": (codes[::2] << 4 | codes[1::2])[:, None], "weight.quant_map": levels}
        tensors["weight.absmax"] = absmax = np.float32(rng.uniform(0.2, 0.4, blocks))
        if nested:
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25}
            inner, outer = (
                np.linspace(-1, 1, 256, dtype="f4"),
                rng.random(-(-blocks // 256), "f4") / 9,
            )
            chosen = rng.integers(0, 256, blocks, np.uint8)
            tensors |= {"weight.nested_quant_map": inner, "weight.nested_absmax": outer}
            tensors["weight.absmax"] = chosen
            absmax = inner[chosen] * outer[np.arange(blocks) // 256] + np.float32(0.25)
        text = json.dumps(state).encode()
        tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(text, np.uint8)
        return tensors, (levels[codes[:count]] * absmax[np.arange(count) // 64]).reshape(shape)

    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
    return packer, {"quant_method": "bitsandbytes", "load_in_4bit": True} | settings


def fp8(scales, activation_scheme="dynamic"):
    """`scales` is "tensor", "channel", or the shape of a block."""

    def packer(rng, shape):
        codes = rng.normal(0, 80, shape).clip(-448, 448).astype(jnp.float8_e4m3fn)
        rows, columns = {"tensor": shape, "channel": (1, shape[1])}.get(scales, scales)
        grid = np.float32(rng.uniform(1e-3, 2e-3, (-(-shape[0] // rows), -(-shape[1] // columns))))
        name = "weight_scale" if isinstance(scales, str) else "weight_scale_inv"
        tensors = {"weight": codes, name: grid.reshape(()) if scales == "tensor" else grid}
        if activation_scheme == "static":
            tensors["input_scale"] = np.float32(0.01)
        each = np.kron(grid, np.ones((rows, columns), np.float32))[: shape[0], : shape[1]]
        return tensors, np.float32(codes) * each

    block = {} if isinstance(scales, str) else {"weight_block_size": list(scales)}
    return packer, {"quant_method": "fp8", "activation_scheme": activation_scheme} | block


def write(folder, reference, method, within=""):
    """Save `reference` with the blocks `within` a module quantized. Returns it decoded."""
    (packer, config), decoded = method, copy.deepcopy(reference)
    reference.save_pretrained(folder, save_original_format=not within)
    tensors = transformers.modeling_utils.load_state_dict(str(folder / "model.safetensors"))
    tensors = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
    for name, module in decoded.named_modules():
        is_transposed = isinstance(module, transformers.pytorch_utils.Conv1D)
        is_in_a_block = within in name and any(map(str.isdigit, name))
        if (is_transposed or isinstance(module, torch.nn.Linear)) and is_in_a_block:
            matrix = module.weight.data.T if is_transposed else module.weight.data
            own, values = packer(np.random.default_rng(zlib.crc32(name.encode())), (*matrix.shape,))
            matrix.copy_(torch.tensor(values))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{suffix}": np.array(x, order="C") for suffix, x in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    entries = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(entries | {"quantization_config": config}))
    return decoded
