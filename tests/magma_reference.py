"""GPT-J with adapters, and MAGMA, put together in torch from transformers and open_clip."""

import json
import re
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from tests.references import randomized

# Six heads and 259 ids leave most meshes something to pad. The head is longer, as MAGMA's is.
VOCAB, HEAD_ROWS, WIDTH, IMAGE_SIZE, IMAGE_TOKENS = 259, 270, 60, 64, 4
GPTJ_SIZES = {"n_embd": WIDTH, "n_inner": 70, "n_head": 6, "n_layer": 2, "rotary_dim": 4}
GPTJ_SIZES |= {"vocab_size": VOCAB, "n_positions": 256, "bos_token_id": 1, "eos_token_id": None}
NEO_CONFIG = {
    "model_type": "gpt_neo",
    "architectures": ["GPTNeoForCausalLM"],
    "jax": True,
    "rotary": True,
    "attention_types": [[["global"], 2]],
    "attention_layers": ["global", "global"],
    "hidden_size": WIDTH,
    "intermediate_size": 70,
    "num_heads": 6,
    "num_layers": 2,
    "rotary_dim": 4,
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
ADAPTERS = {
    "version 1": {"mlp": {"adapter_type": "normal", "downsample_factor": 4}},
    "version 2": {
        "mlp": {"adapter_type": "normal", "downsample_factor": 8},
        "attention": {"adapter_type": "normal", "downsample_factor": 8},
    },
    "parallel": {
        "mlp": {"adapter_type": "parallel", "add_layernorm": True},
        "attention": {"adapter_type": "parallel", "downsample_factor": 7},
    },
    "scaled": {
        "mlp": {"adapter_type": "scaled_parallel"},
        "attention": {"adapter_type": "scaled_parallel", "add_layernorm": True},
    },
    "mixed": {
        "mlp": {"adapter_type": "scaled_parallel"},
        "attention": {"adapter_type": "normal", "add_layernorm": True},
    },
}


def build_gptj(adapters=None, head_rows=VOCAB, **options):
    model = transformers.GPTJForCausalLM(transformers.GPTJConfig(**GPTJ_SIZES | options))
    if head_rows != VOCAB:
        model.lm_head = nn.Linear(WIDTH, head_rows)
    for block in model.transformer.h:
        for site, settings in (adapters or {}).items():
            name = "attn" if site == "attention" else "mlp"
            setattr(block, name, Adapted(getattr(block, name), **settings))
    randomized(model)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                module.weight += 1
    return model


class Adapted(nn.Module):
    def __init__(self, inner, adapter_type="normal", downsample_factor=4, add_layernorm=False):
        super().__init__()
        middle, self.kind, self.inner = WIDTH // downsample_factor, adapter_type, inner
        norm = [nn.LayerNorm(WIDTH)] * add_layernorm
        self.adapter = nn.Sequential(
            *norm, nn.Linear(WIDTH, middle), nn.ReLU(), nn.Linear(middle, WIDTH)
        )
        self.adapter_scale = nn.Parameter(torch.ones(1)) if "scaled" in adapter_type else 1

    def forward(self, hidden_states, **arguments):
        output = self.inner(hidden_states, **arguments)
        y = output[0] if isinstance(output, tuple) else output
        y = y + self.adapter_scale * self.adapter(y if self.kind == "normal" else hidden_states)
        return (y, *output[1:]) if isinstance(output, tuple) else y


def neo_names(state, adapters=None):
    """A GPT-J's tensors as finetuneanon's fork names them, and as MAGMA wraps those."""
    kinds = {site: each.get("adapter_type", "normal") for site, each in (adapters or {}).items()}
    mlp, attention = (kinds.get(site) == "normal" for site in ("mlp", "attention"))
    renamed = {}
    for name, tensor in state.items():
        name = name.replace("fc_in", "c_fc").replace("fc_out", "c_proj")
        name = re.sub(r"\.([qkv]|out)_proj", r".attention.\1_proj", name)
        name = name.replace("mlp.inner", "mlp.0" if mlp else "mlp.module")
        name = name.replace("mlp.adapter", "mlp.1.adapter" if mlp else "mlp.adapter")
        name = name.replace("attn.inner", "attn.attn_block" if attention else "attn.module")
        renamed[name] = tensor
    return renamed


def buffers(state):
    """What the fork stores beside each layer's attention weights."""
    homes = [name.removesuffix("q_proj.weight") for name in state if "q_proj" in name]
    each = {"bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8), "masked_bias": torch.tensor(-1e9)}
    each |= {"scale_attn": torch.tensor(3.0), "sin": torch.zeros(8, 2), "cos": torch.ones(8, 2)}
    return {home + name: tensor for home in homes for name, tensor in each.items()}


def save_neo(model, folder, adapters=None, prefix="", **changes):
    state = neo_names(model.state_dict(), adapters)
    state = {prefix + name: tensor for name, tensor in (state | buffers(state)).items()}
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(NEO_CONFIG | changes))
    return folder


def clip_resnet(depths, width):
    """open_clip's, from its one file: the package as a whole needs torchvision."""
    file = Path(find_spec("open_clip").origin).with_name("modified_resnet.py")
    helpers = mock.Mock(to_2tuple=lambda size: size)
    with mock.patch.dict(sys.modules, {"clip": ModuleType("clip"), "clip.utils": helpers}):
        spec = spec_from_file_location("clip.modified_resnet", file)
        spec.loader.exec_module(module := module_from_spec(spec))
    resnet = module.ModifiedResNet(depths, output_dim=1, heads=1, image_size=(32, 32), width=width)
    resnet.attnpool = nn.Identity()
    return resnet


class ImagePrefix(nn.Module):
    def __init__(self, layernorm):
        super().__init__()
        self.enc, self.proj = clip_resnet([1, 2, 1, 1], 6), nn.Linear(32 * 6, WIDTH)
        self.ln = nn.LayerNorm(WIDTH) if layernorm else nn.Identity()
        randomized(self)
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
                    module.weight += 1
                if isinstance(module, nn.BatchNorm2d):
                    module.running_mean.normal_(0, 0.2, generator=generator)
                    module.running_var.uniform_(0.5, 2, generator=generator)

    def forward(self, pixels):
        return self.ln(self.proj(self.enc(pixels).flatten(2).transpose(1, 2)))


class Magma(nn.Module):
    def __init__(self, adapters, layernorm=True):
        super().__init__()
        self.adapters, self.layernorm = adapters, layernorm
        self.lm, self.image_prefix = build_gptj(adapters, HEAD_ROWS), ImagePrefix(layernorm)
        with torch.no_grad():
            self.lm.lm_head.bias[VOCAB:] += 50  # they would win, if they could be chosen

    def embed(self, parts):
        """Each part is a list of ids or a Pillow image."""
        rows = [
            self.lm.transformer.wte(torch.tensor([part]))
            if isinstance(part, list)
            else self.image_prefix(torch.tensor(clip_pixels(part))[None])
            for part in parts
        ]
        return torch.cat(rows, dim=1)

    def forward(self, parts):
        return self.lm(inputs_embeds=self.embed(parts), use_cache=False).logits[0, :, :VOCAB]

    @torch.no_grad()
    def greedy(self, parts, count):
        ids = []
        for _ in range(count):
            ids.append(int(self([*parts, *[ids] * bool(ids)])[-1].argmax()))
        return ids

    def original_state(self):
        return neo_names(self.state_dict(), self.adapters)

    def save(self, folder, dtype=torch.float32, drop=(), **added):
        """Write DeepSpeed's file and the YAML, and return both paths."""
        state = self.original_state()
        state = {n: t.to(dtype) if t.is_floating_point() else t for n, t in state.items()}
        state |= buffers(state) | {"word_embedding.weight": state["lm.transformer.wte.weight"]}
        state |= {n.replace("lm.transformer.h.", "transformer."): t for n, t in state.items()}
        contents = {
            "module": {name: tensor for name, tensor in state.items() if name not in drop} | added,
            "optimizer": None,
            "lr_scheduler": {"last_batch_iteration": 9},
            "param_shapes": [{name: tensor.shape for name, tensor in state.items()}],
            "sparse_tensor_module_names": set(),
            "buffer_names": {"a", "b"},
            "ds_config": {"fp16": {"enabled": True}, "gradient_clipping": 1.0, 3: (1, 2)},
        }
        torch.save(contents, folder / "mp_rank_00_model_states.pt")
        (folder / "magma.yml").write_text(f"""{{
    # the image encoder
    encoder_name: 'clip_resnet_large',
    adapter_config: {json.dumps(self.adapters)},
    use_image_embed_layernorm: {json.dumps(self.layernorm)},
    image_embed_dropout_prob: 0.1,
    image_size: {IMAGE_SIZE},

    lr: 8.0e-4, # training only
    eval_dataset_dir: null,
}}""")
        return folder / "mp_rank_00_model_states.pt", folder / "magma.yml"


def photo(width=90, height=70, seed=0):
    """Smooth, seeded colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def clip_pixels(image, size=IMAGE_SIZE):
    """CLIP's preprocessing, step by step."""
    short = min(image.size)
    width, height = (int(size * side / short) for side in image.size)
    scaled = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    top, left = int(np.rint((height - size) / 2)), int(np.rint((width - size) / 2))
    square = scaled[top : top + size, left : left + size] / 255
    mean, deviation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    return np.float32((square - mean) / deviation).transpose(2, 0, 1)
