import inspect

import pytest

import jaxmodels as jm
from tests.common import byte_tokenizer
from tests.processes import python
from tests.references import greedy, tiny


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, jaxmodels; print({'jax', 'numpy', 'transformers'} & set(sys.modules))"
    assert python(code) == "set()"


@pytest.mark.slow
def test_no_public_name_starts_a_backend():
    code = """
from jaxmodels import *
emulate_devices(3)  # refuses if a backend has started
import jax
print(len(jax.devices("cpu")))
"""
    assert python(code) == "3"


def test_every_public_name_and_member_is_documented():
    undocumented = set()
    for name in jm.__all__:
        value = getattr(jm, name)
        assert value.__doc__, name
        ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("jaxmodels")]
        for member, code in (each for cls in ours for each in vars(cls).items()):
            is_code = isinstance(code, property) or inspect.isroutine(code)
            is_field = member in getattr(value, "__dataclass_fields__", ())
            is_public = is_code and not is_field and not member.startswith("_")
            if is_public and not inspect.getdoc(getattr(value, member)):
                undocumented.add(f"{name}.{member}")
    assert not undocumented, " ".join(sorted(undocumented))


@pytest.mark.slow
def test_loading_generating_and_saving_need_no_torch(tmp_path):
    reference, tokenizer = tiny(vocab_size=259), byte_tokenizer()
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    code = """
import sys
sys.modules["torch"] = None  # any import of it now fails
import jaxmodels as jm
model, tokenizer = jm.load(sys.argv[1]), jm.load_tokenizer(sys.argv[1])
print(jm.Generator(model, tokenizer).generate("Hi", max_new_tokens=4)[0].token_ids)
jm.save(model, sys.argv[1] + "/again", tokenizer=tokenizer)
"""
    assert python(code, str(tmp_path)) == str(greedy(reference, tokenizer.encode("Hi"), 4))
