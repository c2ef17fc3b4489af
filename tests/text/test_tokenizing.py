import pytest
import tokenizers
import transformers

from jaxmodels.text.tokenizing import opening_ids


@pytest.mark.parametrize(
    ("template", "expected"),
    [("$A", []), ("$A </s>", []), ("<s> $A </s>", [0]), ("</s> $A", [1]), ("<s> </s> $A", [0, 1])],
)
def test_the_opening_is_found_though_the_tokenizer_refuses_unknown_words(template, expected):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "sea": 2}))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert opening_ids(tokenizer) == expected
