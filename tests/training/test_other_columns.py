"""The columns that a row's format doesn't read: handed to a user's loss, or refused."""

import jax.numpy as jnp
import optax
import pytest

import jaxmodels as jm
from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.other_columns import numeric_cells
from jaxmodels.data.row_formats import refuse_unused_keys
from jaxmodels.data.rows import Rows
from jaxmodels.training.datasets import make_datasets, select_objective
from jaxmodels.training.settings import Settings
from tests.common import byte_tokenizer, seeded_llama
from tests.examples import tokenized

MODEL = jm.LlamaForCausalLM(jm.LlamaConfig(vocab_size=259, num_hidden_layers=1), rngs=None)
TOKENIZER = byte_tokenizer()


def first_batch(rows, **options):
    """With the rows in the order of their lengths."""
    rows, settings = Rows.of(rows), Settings.of({"loss": print, **options})
    objective = select_objective(MODEL, rows, settings, RunRules())
    data, _ = make_datasets(objective, MODEL, TOKENIZER, rows, None, settings, RunRules(), None)
    batch = data.batch(0)
    order = (batch["input_ids"] != 0).sum(axis=1).argsort()
    return {name: array[order].tolist() for name, array in batch.items()}


def test_numbers_are_handed_on_whether_from_objects_or_a_table(tmp_path):
    rows = [
        {
            "text": "a",
            "weight": 2,
            "label": True,
            "pair": [1, 2],
            "id": 2**40,
            "note": "x",
            "few": 1,
        },
        {"text": "bb", "weight": 0.5, "label": False, "pair": [3, 4], "id": 1, "note": "y"},
    ]
    (table := tmp_path / "rows.csv").write_text(
        f'text,weight,label,pair,id,note,few\na,2,TRUE,"[1, 2]",{2**40},x,1\n'
        'bb,0.5,false,"[3,4]",1,y,'
    )
    for source in (rows, table):
        batch = first_batch(source)
        others = {
            name: batch[name] for name in batch.keys() - {"input_ids", "attention_mask", "labels"}
        }
        assert others == {"weight": [2, 0.5], "label": [True, False], "pair": [[1, 2], [3, 4]]}


def test_a_weight_that_cannot_reach_the_loss_is_refused():
    with pytest.raises(jm.JaxModelsError, match="can't be handed 'weight'"):
        first_batch([{"text": "a", "weight": 2}, {"text": "b"}])
    with pytest.raises(jm.JaxModelsError, match="has a label, which a language model can't learn"):
        first_batch([{"text": "a", "label": "good"}])


def test_a_prompt_beside_a_dialect_changes_nothing():
    row = {"instruction": "a", "output": "b"}
    (with_it,), (without,) = (
        tokenized(MODEL, TOKENIZER, [each])[0] for each in (row | {"prompt": "c"}, row)
    )
    assert with_it["labels"].tolist() == without["labels"].tolist()


def test_a_list_for_each_token_follows_its_ids_through_padding_and_packing():
    rows = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "gain": [9, 1, 2], "n": 7},
        {"input_ids": [5, 6, 7], "gain": [3, 4, 5], "n": 8},
    ]
    batch = first_batch(rows)
    assert (batch["gain"], batch["n"]) == ([[1, 2, 0], [3, 4, 5]], [7, 8])
    packed = first_batch(rows, packing=True)
    assert (packed["gain"][0][:6], packed["n"][0][:6]) == ([3, 4, 5, 1, 2, 0], [8, 8, 8, 7, 7, 0])


@pytest.mark.slow
def test_a_loss_reads_a_column_and_a_resume_notices_its_change(tmp_path):
    def of_the_score(model, batch, key):
        return batch["score"], jnp.ones_like(batch["score"])

    def train(scores):
        rows = [{"text": "ab", "score": score} for score in scores]
        options = {"loss": of_the_score, "optimizer": optax.sgd(0.0), "output": tmp_path}
        return jm.finetune(
            seeded_llama(vocab_size=259, num_hidden_layers=1), TOKENIZER, rows, **options
        )

    assert train([1.0, 4.0]).metrics[0]["loss"] == 2.5
    with pytest.raises(jm.JaxModelsError, match="other columns differ"):
        train([1.0, 5.0])
    with pytest.raises(KeyError, match="only if every row has a number"):
        jm.evaluate(seeded_llama(vocab_size=259), TOKENIZER, [{"text": "a"}], loss=of_the_score)


@pytest.mark.parametrize(
    "row",
    [
        {"text": "a", "text_rejected": "b"},
        {"text": "a", "positive": "b"},
        {"text": "a", "hard_negatives": ["b"]},
        {"text": "a", "Text B": "b"},
        {"prompt": "a", "completion": "b", "rejectedCompletion": "c"},
        {"prompt": "a", "completion": "b", "completion_2": "c"},
        {"prompt": "a", "completion": "b", "dispreferred": [{"role": "assistant", "content": "c"}]},
        {"instruction": "a", "output": "b", "worse_output": "c"},
        {"prompt": "a", "completion": "b", "rejected_model_response": "c"},
        {"prompt": "2+2=", "completion": "4", "losing_completion": "5"},
        {"prompt": "a", "completion": "b", "completion_b": "..."},
        {"input_ids": [1, 5, 6], "rejected_input_ids": [1, 7, 8]},
    ],
    ids=lambda row: [*row][-1],
)
def test_another_side_of_a_preference_or_a_pair_is_never_ignored(row):
    with pytest.raises(jm.JaxModelsError, match="looks like one side of a preference or a pair"):
        tokenized(MODEL, TOKENIZER, [row])


def test_a_pair_with_a_score_is_not_taken_for_a_match():
    with pytest.raises(jm.JaxModelsError, match="has the key 'score'"):
        refuse_unused_keys("pair", {"anchor": "a", "positive": "b", "score": 0.0})


def test_an_optional_text_that_looks_like_a_number_stays_a_text():
    pair = {"anchor": "a", "positive": "b", "negative": "1984", "negative_2": "7", "year": "1984"}
    assert [*numeric_cells(pair, "pair", ())] == ["year"]
    assert not numeric_cells({"prompt": "1", "chosen": "2", "rejected": "3"}, "preference", ())
    assert not numeric_cells({"text": "1", "text_pair": "2", "label": 1}, "label", ())


def test_what_is_only_about_a_side_is_no_side():
    about = {"chosen_model": "x", "positive": "0.3", "is_negative": False, "position": "top"}
    about |= {"positive_passage_id": "d1", "model_rejected": "y", "negative_id_2": "d2"}
    assert len(tokenized(MODEL, TOKENIZER, [{"text": "a", **about}])) == 1
    assert (
        len(tokenized(MODEL, TOKENIZER, [{"chosen": "a", "rejected": "b", "old_chosen": "c"}])) == 1
    )


def test_the_fence_around_a_copied_table_is_no_prompt(tmp_path):
    (table := tmp_path / "rows.csv").write_text("```csv\nprompt,answer\nOne,1\n```\n")
    assert [row for _, row in Rows(table)] == [{"prompt": "One", "answer": "1"}]
