"""Tiny seeded image models from transformers, and what its processors make of a chat.

The processors of these families need torchvision. So a `Family` has its image processor, which
needs only Pillow, and says how the processor writes each image into the text.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
import transformers

from tests.common import byte_tokenizer
from tests.references import randomized

FIRST_SPECIAL = 259  # the id of the first of a family's `tokens`, which is that of an image's token
TEXT = {
    "vocab_size": 263,
    "hidden_size": 48,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "eos_token_id": None,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    model_type: str
    config: dict  # for transformers' config
    image_processor: str  # the name of its class
    settings: dict  # of that
    tokens: list[str]
    in_template: str  # what the chat template writes for an image
    placeholder: str  # the part of that which the processor replaces
    replacement: Callable[[dict, int], str]  # from the image processor's result, for its n-th image
    call_settings: dict = field(default_factory=dict)  # that the processor adds to `settings`
    token_types: str | None = None  # the name of the array that marks images' tokens
    adjust: Callable = lambda model: None  # what `randomized` leaves out or gets wrong

    @cache  # noqa: B019
    def tokenizer(self):
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(self.tokens, special_tokens=True)
        tokenizer.pad_token = "<pad>"
        tokenizer.chat_template = (
            "<s>{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
            f"{{{{ '{self.in_template}' if part.type == 'image' else part.text }}}}"
            "{% endfor %}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
        )
        return tokenizer

    def build(self, text=(), vision=(), **options):
        entries = copy.deepcopy(self.config) | options
        entries["text_config"] |= dict(text)
        entries["vision_config"] |= dict(vision)
        config = transformers.AutoConfig.for_model(self.model_type, **entries)
        auto = transformers.AutoModelForImageTextToText
        model = randomized(auto.from_config(config, attn_implementation="eager"))
        self.adjust(model)
        # An answer that held this token would be taken for an image in the next whole pass.
        model.get_output_embeddings().weight.data[FIRST_SPECIAL] = 0
        return model

    @cache  # noqa: B019
    def reference(self):
        """For tests that leave it as it is."""
        return self.build()

    def processor(self, **settings):
        return getattr(transformers, self.image_processor)(
            **copy.deepcopy(self.settings | settings)
        )

    def save(self, folder, model=None):
        (model or self.reference()).save_pretrained(folder)
        self.processor().save_pretrained(folder)
        self.tokenizer().save_pretrained(folder)
        return folder

    def inputs(self, chats, prompt=True, **settings):
        """For these chats together, padded on the right."""
        options = {"tokenize": False, "add_generation_prompt": prompt}
        texts = self.tokenizer().apply_chat_template(chats, **options)
        parts = [part for chat in chats for message in chat for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        return self.inputs_of_texts(texts, images, **settings)

    def inputs_of_texts(self, texts, images, **settings):
        pixels = {}
        if images:
            pixels = self.processor(**settings)(images, return_tensors="pt", **self.call_settings)
        replacements = (self.replacement(pixels, index) for index in range(len(images)))
        expanded = []
        for text in texts:
            first, *others = text.split(self.placeholder)
            expanded.append(first + "".join(next(replacements) + other for other in others))
        options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt"}
        inputs = {**self.tokenizer()(expanded, **options), **pixels}
        for name in ("num_soft_tokens_per_image", "num_crops"):  # which are only for the processor
            inputs.pop(name, None)
        return self.with_ids(inputs, inputs["input_ids"], inputs["attention_mask"])

    def with_ids(self, inputs, ids, mask=None):
        """`inputs` with other ids, which mark the same images."""
        ids = torch.as_tensor(ids)
        types = {self.token_types: (ids == FIRST_SPECIAL).long()} if self.token_types else {}
        mask = torch.ones_like(ids) if mask is None else mask
        return inputs | types | {"input_ids": ids, "attention_mask": mask}

    def mean_loss(self, model, chats):
        """Over the assistant's turns of all the chats, each of which runs alone."""
        total, count = 0, 0
        for chat in chats:
            inputs = self.inputs([chat], prompt=False)
            ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
            for index in (i for i, message in enumerate(chat) if message["role"] == "assistant"):
                start = self.inputs([chat[:index]])["input_ids"].shape[1]
                stop = self.inputs([chat[: index + 1]], prompt=False)["input_ids"].shape[1]
                predicted = logits[start - 1 : stop - 1]
                total += torch.nn.functional.cross_entropy(
                    predicted, ids[start:stop], reduction="sum"
                )
                count += stop - start
        return total / count


def _centre_the_norms(model):
    """Qwen3.5 adds one to these. At twice the usual gain, attention would magnify each rounding."""
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            module.weight.data -= 1


def _qwen(model_type, text, vision=()):
    tower = {
        "hidden_size": 40,
        "intermediate_size": 27,
        "depth": 2,
        "num_heads": 5,
        "patch_size": 2,
    }
    tower |= {"out_hidden_size": 48, "num_position_embeddings": 25, **dict(vision)}
    return Family(
        model_type=model_type,
        config={
            "text_config": TEXT | text,
            "vision_config": tower,
            "image_token_id": 259,
            "vision_start_token_id": 260,
            "vision_end_token_id": 261,
            "video_token_id": 262,
        },
        image_processor="Qwen2VLImageProcessorPil",
        settings={"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 640}},
        tokens=["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        in_template="<|vision_start|><|image_pad|><|vision_end|>",
        placeholder="<|image_pad|>",
        replacement=lambda pixels, n: (
            "<|image_pad|>" * int(pixels["image_grid_thw"][n].prod() // 4)
        ),
        token_types="mm_token_type_ids",
        adjust=_centre_the_norms,
    )


def _pixtral_rows(pixels, index):
    rows, columns = (int(side) // 4 for side in pixels["image_sizes"][index])
    return "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"


def _set_gemma4_buffers(model):
    """Bounds that are near enough to matter, and that differ between projections."""
    generator = torch.Generator().manual_seed(1)
    signs = {"_min": -1, "_max": 1, "std_bias": 1, "std_scale": 1, "layer_scalar": 1}
    for name, buffer in model.named_buffers():
        for sign in (sign for ending, sign in signs.items() if name.endswith(ending)):
            buffer.copy_(sign * (0.7 + torch.rand(buffer.shape, generator=generator)))


# The window is shorter than an image, and so hides the start of one from its end.
_GEMMA = TEXT | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SMALL_TOWER = {"hidden_size": 20, "intermediate_size": 27, "num_hidden_layers": 2, "patch_size": 2}
# Of a head's eight turning pairs, three follow the row and two the column.
_GRID_ROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [3, 3, 2]}
_HYBRID = {
    "head_dim": 32,
    "rope_parameters": _GRID_ROPE | {"partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 27,
}
FAMILIES = [
    Family(
        model_type="mistral3",
        config={
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": {
                "model_type": "pixtral",
                "hidden_size": 40,
                "intermediate_size": 27,
                "num_hidden_layers": 2,
                "num_attention_heads": 5,
                "patch_size": 2,
                "hidden_act": "silu",
            },
            "image_token_index": 259,
            "tie_word_embeddings": False,
        },
        image_processor="PixtralImageProcessorPil",
        settings={"patch_size": 2, "size": {"longest_edge": 28}},
        call_settings={"patch_size": 4},
        tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        in_template="[IMG]",
        placeholder="[IMG]",
        replacement=_pixtral_rows,
    ),
    _qwen(
        "qwen3_vl",
        {"num_hidden_layers": 4, "head_dim": 16, "rope_parameters": _GRID_ROPE},
        {"depth": 3, "deepstack_visual_indexes": [0, 1]},
    ),
    _qwen("qwen3_5", _HYBRID),
    _qwen("qwen3_5_moe", _HYBRID | _EXPERTS),
    Family(
        model_type="gemma3",
        config={
            "text_config": _GEMMA | {"query_pre_attn_scalar": 3},
            "vision_config": _SMALL_TOWER
            | {"num_attention_heads": 5, "image_size": 17, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": 259,
            "boi_token_index": 260,
            "eoi_token_index": 261,
        },
        image_processor="Gemma3ImageProcessorPil",
        settings={"size": {"height": 17, "width": 17}},
        tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        in_template="<start_of_image>",
        placeholder="<start_of_image>",
        replacement=lambda *_: f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n",
        token_types="token_type_ids",
    ),
    Family(
        model_type="gemma4",
        config={
            "text_config": _GEMMA
            | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 2.0}
            | {"global_head_dim": 16, "hidden_size_per_layer_input": 4}
            | {"vocab_size_per_layer_input": 263},
            "vision_config": _SMALL_TOWER
            | {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8}
            | {"num_hidden_layers": 1, "pooling_kernel_size": 2, "position_embedding_size": 140}
            | {"use_clipped_linears": True, "standardize": True},
            "image_token_id": 259,
            "boi_token_id": 260,
            "eoi_token_id": 261,
        },
        image_processor="Gemma4ImageProcessorPil",
        settings={"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        tokens=["<|image|>", "<|image>", "<image|>"],
        in_template="<|image|>",
        placeholder="<|image|>",
        replacement=lambda pixels, n: (
            f"<|image>{'<|image|>' * int(pixels['num_soft_tokens_per_image'][n])}<image|>"
        ),
        token_types="mm_token_type_ids",
        adjust=_set_gemma4_buffers,
    ),
]


def family(model_type):
    return next(member for member in FAMILIES if member.model_type == model_type)
