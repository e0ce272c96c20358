"""Formats, generation, scores and bad input."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hfplugins import UsageError
from hfplugins.context_tuning.answering import compute_metrics
from hfplugins.data.task_rows import Row
from tests import tiny

from . import kit
from .kit import DEMOS, QUERIES, gap


def plain_answer(model, text, count):
    ids = torch.tensor([kit.encode(text)])
    return kit.TOKENIZER.decode(model.eval().generate(ids, max_new_tokens=count)[0, ids.size(1) :], True).strip()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma"])
def test_packed_generation_is_each_inputs_own_greedy_answer(family, tmp_path):
    built = kit.trainer(tmp_path, model := tiny.model(family, initializer_range=0.5), max_answer_tokens=4)
    context, inputs = kit.TOKENIZER.decode(kit.context_of(DEMOS)), ["ox", "oxen", "a long one", "ox"]
    assert built.generate(inputs) == [plain_answer(model, f"{context} {text} ", 4) for text in inputs]
    assert built.generate(inputs, baseline="zero_shot") == [plain_answer(model, f"{text} ", 4) for text in inputs]


def test_an_answer_ends_at_the_separator(tmp_path):
    model, rows = tiny.model(), [{"input": "a", "output": "x"}, {"input": "b", "output": "y"}]
    built = kit.trainer(tmp_path, model, rows, rows, example_separator="\n")
    script = iter(kit.encode("x\nz"))
    built.model.base_model.lm_head.register_forward_hook(
        lambda head, args, logits: logits.index_fill(-1, torch.tensor(next(script), device=logits.device), 99)
    )
    assert built.evaluate() == {"eval_accuracy": 0.5}
    assert [next(script)] == kit.encode("z")


@pytest.mark.parametrize(
    ("settings", "end"),
    [({"example_separator": "\n", "output_separator": ":"}, "\n"), ({"use_chat_template": True}, "<eos>")],
)
def test_the_end_of_a_generated_answer_is_trained_too(settings, end, tmp_path):
    rows = [{"input": text, "output": "ok"} for text in "ab"]
    for demos, labels in ((rows, "ok" + end), (DEMOS, DEMOS[0]["output"])):
        assert kit.trainer(tmp_path, demos=demos, **settings).task.context.pairs[0][1] == kit.encode(labels)


def word_pieces(sentencepiece):
    """A tokenizer whose words begin with their space."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if sentencepiece else pre_tokenizers.ByteLevel(False)
    backend.decoder = decoders.Metaspace() if sentencepiece else decoders.ByteLevel()
    words = [word for row in DEMOS + QUERIES for word in [*row["input"].split(), *row["options"]]]
    backend.train_from_iterator([" ".join(words), *words, "Q : A ? 0 \n a"], trainers.BpeTrainer(show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("sentencepiece", [True, False])
@pytest.mark.parametrize(("head", "middle", "between"), [("", " ", " "), ("Q: ", "?\nA: ", "\n"), ("", "\n", "\n\n")])
def test_pieces_get_the_tokens_of_running_text(sentencepiece, head, middle, between, tmp_path):
    tokenizer = word_pieces(sentencepiece)
    form = {"input_template": head + "{input}", "output_separator": middle, "example_separator": between}
    task = kit.trainer(tmp_path, tokenizer=tokenizer, **form).task
    text = between.join(f"{head}{row['input']}{middle}{row['output']}" for row in [*DEMOS, DEMOS[0]])
    assert task.context.tokens + [token for part in task.context.pairs[0] for token in part] == tokenizer.encode(text)


def test_separate_pieces_have_a_token_for_each_space_and_warn_where_that_doubles_it(tmp_path, caplog):
    tokenizer = word_pieces(False)
    read, _ = kit.trainer(tmp_path, tokenizer=tokenizer, tokenize_separately=True).task.context.pairs[0]
    assert read == [token for text in (" ", DEMOS[0]["input"], " ") for token in tokenizer.encode(text)]
    assert "adds a space" not in caplog.text
    kit.trainer(tmp_path, tokenizer=word_pieces(True), tokenize_separately=True)
    assert "adds a space" in caplog.text


@pytest.mark.parametrize("sentencepiece", [True, False])
def test_by_default_options_are_scored_as_they_stand_in_running_text(sentencepiece, tmp_path, caplog):
    tokenizer, row = word_pieces(sentencepiece), QUERIES[0]
    built = kit.trainer(tmp_path, model := tiny.model(), tokenizer=tokenizer)
    text = " ".join([*(f"{each['input']} {each['output']}" for each in DEMOS), row["input"]])
    before = tokenizer.encode(text)
    options = [tokenizer.encode(f"{text} {option}")[len(before) :] for option in row["options"]]
    assert gap(built.option_losses([row]), [[kit.plain_loss(model, before, option) for option in options]]) < 1e-5
    assert "adds a space" not in caplog.text


@pytest.mark.parametrize("asked", [True, "checkpoint-1"])
def test_a_run_that_began_with_separate_pieces_resumes_with_them(asked, tmp_path):
    settings = {"tokenizer": word_pieces(False), "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
    whole = kit.trainer(tmp_path / "whole", tokenize_separately=True, max_example_tokens=3, **settings)
    whole.train()
    shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "checkpoint-1")
    resumed = kit.trainer(tmp_path, **settings)
    assert kit.weights(resumed).shape != kit.weights(whole).shape
    resumed.train(asked is True or str(tmp_path / asked))
    assert gap(kit.weights(resumed), kit.weights(whole)) == 0
    assert resumed.option_losses(QUERIES) == whole.option_losses(QUERIES)
    resumed.save_model()
    assert json.loads((tmp_path / "context_tuning.json").read_text())["output_prefix"] == ""


def test_the_chat_template_makes_each_demonstration_a_turn(tmp_path):
    built = kit.trainer(tmp_path, model := tiny.model(), use_chat_template=True, input_template="Q: {input}?")
    row, turns = QUERIES[0], []
    for each in [*DEMOS, row]:
        turns += [{"role": "user", "content": f"Q: {each['input']}?"}, {"role": "assistant", "content": each["output"]}]
    before = kit.TOKENIZER.apply_chat_template(turns[:-1], add_generation_prompt=True)["input_ids"]
    expected = [kit.plain_loss(model, before, kit.encode(option)) for option in row["options"]]
    assert gap(built.option_losses([row]), [expected]) < 1e-5


def test_a_packed_row_may_be_longer_than_the_model(tmp_path):
    model, queries = tiny.model("gpt2"), kit.rows(64)
    model.set_attn_implementation("eager")
    built = kit.trainer(tmp_path, model, per_device_eval_batch_size=64)
    expected = kit.plain_losses(model, kit.context_of(DEMOS) + kit.encode(" "), queries[-2:])
    assert gap(built.option_losses(queries)[-2:], expected) < 1e-5


def test_a_long_input_loses_its_end_and_is_reported(tmp_path, caplog):
    built = kit.trainer(tmp_path, max_example_tokens=16)
    long, cut = (QUERIES[0] | {"input": text} for text in ("0123456789abcdef", "0123456789a"))
    assert built.option_losses([QUERIES[1], long]) == built.option_losses([QUERIES[1], cut])
    assert caplog.text.count("`rows`: inputs are cut at their end to fit `max_example_tokens`, in row 1.") == 1


def test_by_default_no_input_is_cut(tmp_path):
    model, row = tiny.model(max_position_embeddings=512), QUERIES[0] | {"input": "x" * 300 + " or a cat?"}
    expected = kit.plain_losses(model, kit.context_of(DEMOS) + kit.encode(" "), [row])
    assert gap(kit.trainer(tmp_path, model).option_losses([row]), expected) < 1e-5


def test_macro_f1_is_over_the_classes_that_occur_and_needs_shared_options():
    rows = [Row(0, "x", truth, ("a", "b", "c")) for truth in "aab"]
    assert compute_metrics(rows, "acb") == pytest.approx({"accuracy": 2 / 3, "macro_f1": (2 / 3 + 1) / 2})
    assert compute_metrics([*rows, Row(0, "x", "a", ("a", "d"))], "acba") == {"accuracy": 0.75}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"demos": DEMOS[:1]}, "a single demonstration"),
        ({"demos": []}, "`train_dataset` has no rows"),
        ({"queries": [*QUERIES, QUERIES[0] | {"output": "pot"}]}, "Row 7 of `eval.*: the output 'pot' is not"),
        ({"demos": kit.rows(30)}, r"exceed the model's 256 positions. The first \d+ would fit"),
        ({"queries": [QUERIES[0] | {"input": "x" * 200}]}, "with row 0 of `eval_dataset`"),
        ({"queries": [{"input": "a", "output": "b"}]}, "a space does not show where one ends"),
        ({"demos": [*DEMOS, {"input": "a", "output": "b"}]}, "only one has `options`"),
        ({"max_example_tokens": 5}, "leaves no room for the input"),
        ({"queries": [{"input": "a", "output": "b\nc"}], "example_separator": "\n"}, "holds the separator"),
        ({"queries": [{"input": "a", "output": "b" * 40}], "example_separator": "\n"}, "`max_answer_tokens` is 32"),
        ({"example_separator": "\\n"}, "a backslash and an n"),
        ({"input_column": "text"}, "no `text`, but input"),
        ({"token_dropout": 1}, "`token_dropout`"),
        ({"variant": "prefix"}, "`variant`"),
        ({"input_template": "{text}"}, "must contain {input} once"),
        ({"activation_checkpointing": True}, "checkpointed layers drop the cache"),
    ],
)
def test_a_mistake_is_refused_when_the_trainer_is_built(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        kit.trainer(tmp_path, **settings)
