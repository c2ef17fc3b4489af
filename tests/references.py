"""Seeded transformers models, from which the expected values come."""

import copy
import json
import re
from functools import cache

import numpy as np
import torch
import transformers

import jaxmodels as jm
from tests.common import BERT_SIZES, SIZES, assert_close


def build(family="llama", *, head=True, **options):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | options)))
    auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    return randomized(auto.from_config(config))


def randomized(model):
    """Every parameter is random: norms at 1 and biases at 0 would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if "norm.weight" in name.lower() else 0.15 * noise)
        # These add one themselves. At twice the scale, transformers' own two forms of the delta
        # rule differ by more than the tests allow.
        for module in model.modules():
            if re.fullmatch(r"Qwen3(Next|_5|_5Moe)RMSNorm", type(module).__name__):
                module.weight -= 1
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):  # below zero, to show how a router masks groups
                buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator) - 1)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2, generator=generator)
        for module in model.modules():
            # Where scores aren't scaled, a trained norm does it. Without, rounding is magnified.
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight /= module.head_dim**0.5
    return model.eval()


tiny = cache(build)  # for tests that leave the model as it is


@torch.no_grad()
def run(model, *args, **kwargs):
    """Call a transformers model on NumPy arrays."""
    kwargs = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}
    return model(*map(torch.tensor, args), **kwargs)


def greedy(model, prompt, count, **options):
    ids = torch.tensor([list(prompt)])
    options = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": count} | options
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, ids.shape[1] :].tolist()


def assert_generates_as(reference, model, prompts, count):
    """The same greedy tokens and log-probabilities, with fewer slots than there are prompts."""
    generator = jm.Generator(model, batch_size=2)
    results = generator.generate(prompts, max_new_tokens=count, logprobs=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == greedy(reference, prompt, count)
        logits = run(reference, [prompt + result.token_ids[:-1]]).logits[0, -count:]
        assert_close(result.logprobs, logits.log_softmax(-1)[range(count), result.token_ids])


def read_by_transformers(model, reference):
    """Our weights in a model like `reference`. transformers joins experts as it reads them."""
    stored = {name: torch.tensor(x) for name, x in model.state_dict().items()}
    return type(reference).from_pretrained(None, config=reference.config, state_dict=stored)


def with_weights_of(model, reference):
    rounded = copy.deepcopy(reference)
    rounded.load_state_dict({n: torch.tensor(x) for n, x in model.state_dict().items()}, False)
    return rounded


def build_bert(name="BertModel", **options):
    config = transformers.BertConfig(**BERT_SIZES | options)
    return randomized(getattr(transformers, name)(config))


def word_tokenizer():
    """Each letter is a token, so a word of several is several. It cuts and pads unless stopped."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    tokenizer = transformers.BertTokenizer(
        {t: i for i, t in enumerate(tokens)}, model_max_length=64
    )
    tokenizer.backend_tokenizer.enable_truncation(5)
    tokenizer.backend_tokenizer.enable_padding(length=5)
    return tokenizer


def words(count, seed=0):
    rng = np.random.default_rng(seed)
    return " ".join("".join(rng.choice(list("abcdefgh"), rng.integers(1, 4))) for _ in range(count))


def run_on_text(model, tokenizer, *text, **options):
    with torch.no_grad():
        return model(**tokenizer(*text, return_tensors="pt", truncation=True, **options))
