"""Seeded transformers models, from which the expected values come."""

import json
from functools import cache

import numpy as np
import tokenizers
import torch
import transformers

import jaxmodels as jm

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Nothing divides by much, so most meshes pad every split axis.
SIZES = {
    "vocab_size": 101,
    "hidden_size": 72,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EVEN = {"vocab_size": 128, "intermediate_size": 64, "num_attention_heads": 8}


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
    return model.eval()


tiny = cache(build)  # for tests that leave the model as it is


def mesh(tp=1, dp=1):
    return jm.make_mesh(tp=tp, dp=dp)


def token_ids(*shape, seed=0, vocab_size=SIZES["vocab_size"]):
    return np.random.default_rng(seed).integers(3, vocab_size, shape)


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


def assert_close(actual, expected, atol=1e-4):
    expected = expected.detach().float().numpy() if torch.is_tensor(expected) else expected
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.float32(actual), expected, rtol=0, atol=atol, equal_nan=False)


def byte_tokenizer():
    """One token for each byte, so most characters span several. 259 ids; 1 is BOS, 2 is EOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    template = (
        "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def edit_json(path, drop=(), **changes):
    entries = {k: v for k, v in json.loads(path.read_text()).items() if k not in drop}
    path.write_text(json.dumps(entries | changes))


BERT_SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
}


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
