import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorForLanguageModeling

from hfplugins.errors import UsageError
from hfplugins.lm.tokenization import tokenize_row

from .. import templates, tiny
from ..libraries import has
from ..training import at_setup, dpo_trainer, sft_trainer, trainer

TOKENIZER = tiny.tokenizer()


def turn(role, content):
    return {"role": role, "content": content}


def responses(batch):
    """The text that carries a loss in each row."""
    return sorted(TOKENIZER.decode(labels[labels != -100]) for labels in batch["labels"])


def first_batch(built, rows):
    return at_setup(built, lambda host: host.side_data(rows, name="rows").draw(1)[0])


FORMATS = {
    "strings": lambda request, response: {"prompt": request, "completion": response},
    "messages": lambda request, response: {"messages": [turn("user", request), turn("assistant", response)]},
    "turns": lambda request, response: {"prompt": [turn("user", request)], "completion": [turn("assistant", response)]},
}


@pytest.mark.parametrize("build", [trainer, sft_trainer, dpo_trainer])
@pytest.mark.parametrize("form", FORMATS)
def test_only_responses_carry_a_loss(tmp_path, build, form):
    rows = [FORMATS[form]("Do my sums", "No."), FORMATS[form]("Hi", "Hello there.")]
    assert responses(first_batch(build(tmp_path), Dataset.from_list(rows))) == ["Hello there.<eos>", "No.<eos>"]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("ab é\n", max_size=6), st.text("XY ü\n", max_size=6)), min_size=1, max_size=4))
def test_every_assistant_turn_of_a_chat_is_labelled_and_nothing_else(exchanges):
    messages = [t for request, response in exchanges for t in (turn("user", request), turn("assistant", response))]
    [row] = tokenize_row({"messages": messages}, TOKENIZER, encoder_decoder=False)
    labelled = [token for token, label in zip(row["input_ids"], row["labels"], strict=True) if label == token]
    assert TOKENIZER.decode(labelled) == "".join(f"{response}<eos>" for _, response in exchanges)


def test_a_collator_that_would_overwrite_the_labels_is_not_used(tmp_path):
    built = trainer(tmp_path, rows=[{"input_ids": row["input_ids"]} for row in tiny.token_rows(4)])
    built.data_collator = DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    assert responses(first_batch(built, [{"prompt": "Do my sums", "completion": "No."}])) == ["No.<eos>"] * 2


def test_an_encoder_decoder_gets_the_request_as_input_and_the_response_as_labels(tmp_path):
    built = trainer(tmp_path, model=tiny.model("t5"), rows=tiny.token_rows(4, family="t5"))
    batch = first_batch(built, [{"prompt": "Do my sums", "completion": "No."}])
    assert (TOKENIZER.decode(batch["input_ids"][0]), responses(batch)) == ("Do my sums", ["No."] * 2)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_under_packing_a_micro_batch_is_as_full_as_the_training_datas_and_no_row_is_cut(tmp_path, strategy):
    built = sft_trainer(tmp_path, packing=True, packing_strategy=strategy, max_length=64)
    rows = [{"prompt": "Hi", "completion": f"No {number}."} for number in range(10, 99)]

    def draws(host):
        data = host.side_data(rows, name="rows")
        first, position, later = data.draw(1), data.position, data.draw(2)
        data.position = position
        return first + later, data.draw(2)

    batches, resumed = at_setup(built, draws)
    assert all(2 * 64 - 12 < batch["input_ids"].numel() <= 2 * 64 for batch in batches)
    drawn = "".join(text for batch in batches for text in responses(batch)).split("<eos>")[:-1]
    assert len(drawn) == len(set(drawn)) > 30 and set(drawn) <= {row["completion"] for row in rows}
    assert list(map(responses, resumed)) == list(map(responses, batches[1:]))


def test_under_packing_few_rows_are_not_repeated_to_fill_a_micro_batch(tmp_path):
    built = sft_trainer(tmp_path, packing=True, packing_strategy="wrapped", max_length=64)
    batch = first_batch(built, [{"prompt": "Hi", "completion": letter} for letter in "abc"])
    assert responses(batch) == ["a<eos>", "b<eos>", "c<eos>"]


def test_under_packing_a_batch_is_not_filled_with_repeats_from_the_next_pass(tmp_path):
    built = sft_trainer(tmp_path, packing=True, packing_strategy="wrapped", max_length=128)
    rows = [{"prompt": "Hi", "completion": f"No {number}."} for number in range(10, 50)]

    def draws(host):
        data = host.side_data(rows, name="rows")
        return [responses(data.draw(1)[0]) for _ in range(8)]

    batches = at_setup(built, draws)
    assert sum(map(len, batches)) > 2 * len(rows) and all(len(set(own)) == len(own) for own in batches)


@pytest.mark.parametrize(("multiple", "shape"), [(64, (2, 64)), (16, (8, 16))])
def test_under_packing_the_collators_padding_counts(tmp_path, multiple, shape):
    built = sft_trainer(tmp_path, packing=True, packing_strategy="wrapped", max_length=64, pad_to_multiple_of=multiple)
    assert first_batch(built, [{"prompt": "Hi", "completion": "No."}] * 40)["input_ids"].shape == shape


def test_cut_and_dropped_rows_are_reported(tmp_path, caplog):
    pairs = [("Hi", "No."), ("Hi", "A response that is too long."), ("A request that is too long", "No."), ("Hi", "")]
    batch = first_batch(sft_trainer(tmp_path, max_length=12), [FORMATS["strings"](*pair) for pair in pairs])
    assert responses(batch) == ["A response", "No.<eos>"]
    assert "of 4 rows, 1 were cut short and 2 were dropped" in caplog.text


@pytest.mark.parametrize(
    ("build", "rows", "message"),
    [
        (trainer, ["Hello"], "Row 0 of `rows` is a str"),
        (trainer, [{"question": "Hi", "answer": "No."}], r"cannot batch `rows`.*\['question', 'answer'\]"),
        (sft_trainer, [{"body": "Hi. No."}], r"cannot batch `rows`.*`messages`"),
        (trainer, [*tiny.text_rows(2), {"prompt": "Hi", "completion": None}], "Row 2 of `rows` has the fields"),
        (trainer, [{"prompt": "Hi", "completion": 3}], "Row 0 of `rows` cannot be used"),
        (trainer, [{"prompt": "Hi", "completion": "Go away.", "label": False}], "marks the response as undesirable"),
        (trainer, [{**tiny.chat_rows(1)[0], "images": ["cat.png"]}], "its `images` would be left out"),
        (trainer, Dataset.from_list(tiny.text_rows(1)).to_pandas(), "is a pandas table"),
        (trainer, [{"messages": [turn("user", "Hi")]}], "No row of `rows` has a response"),
        (trainer, [{"messages": [turn("user", "Hi"), {"role": "assistant"}]}], "needs a `role` and a `content`"),
        (dpo_trainer, [{"question": "Hi"}], "DPOTrainer cannot take a loss on `rows`"),
    ],
)
def test_unusable_rows_are_refused_with_the_cause(tmp_path, build, rows, message):
    with pytest.raises(UsageError, match=message):
        first_batch(build(tmp_path), rows)


def test_text_is_refused_without_a_tokenizer_or_a_model_that_generates(tmp_path):
    built = trainer(tmp_path)
    built.processing_class = None
    with pytest.raises(UsageError, match="has no tokenizer"):
        first_batch(built, tiny.text_rows(2))
    with pytest.raises(UsageError, match="does not generate text"):
        first_batch(trainer(tmp_path, model=tiny.model("bert")), tiny.text_rows(2))


@pytest.mark.parametrize("template", ["llama3", "qwen2_5", "qwen3", "gptoss", "phi3", "gemma3"])
def test_real_templates_label_each_response_once_and_no_request(template):
    text = templates.template(template)
    messages = [turn("user", "ASK-1"), turn("assistant", "SAY-1"), turn("user", "ASK-2"), turn("assistant", "SAY-2")]
    rows = tokenize_row({"messages": messages, "tools": "[]"}, TOKENIZER, encoder_decoder=False, template=text)
    labelled = TOKENIZER.decode([label for row in rows for label in row["labels"] if label != -100])
    assert [labelled.count(word) for word in ("SAY-1", "SAY-2", "ASK")] == [1, 1, 0]


def test_padding_in_tokenised_rows_is_neither_attended_to_nor_learnt(tmp_path):
    built = trainer(tmp_path, rows=[{"input_ids": row["input_ids"]} for row in tiny.token_rows(4)])
    built.data_collator = DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    row = dict(TOKENIZER("Hello", padding="max_length", max_length=8))
    batch = first_batch(built, [{**row, "labels": row["input_ids"]}])
    assert (responses(batch), batch["attention_mask"][0].tolist()) == (["Hello"] * 2, row["attention_mask"])


def test_pairs_that_also_have_messages_are_pairs_under_dpo(tmp_path):
    rows = [{**pair, **chat} for pair, chat in zip(tiny.preference_rows(2), tiny.chat_rows(2), strict=True)]
    batch = first_batch(dpo_trainer(tmp_path), rows)
    assert len(batch["completion_mask"]) == 4 if has(trl="0.29") else len(batch["rejected_input_ids"]) == 2
