"""A recipe's training rows under the model's chat template, and how `check` shows each dataset."""

import json
import re
from pathlib import Path

import pytest
from datasets import Dataset

from hfplugins.cli.run import run
from tests import templates, tiny
from tests.chats import CHATS, TOOLS, assistant, call, in_parts, user
from tests.cli.project import KINDS, LISA, build_trainer, distance, write_rows

PLAIN = CHATS["one exchange"]


def with_template(name):
    Path("template.jinja").write_text(templates.template(name), encoding="utf-8")
    return {"chat_template_path": "template.jinja"}


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("smollm2", {"messages": [user("?"), call(box="4")]}, "leaves out the tool call of message 1 (assistant)"),
        ("smollm2", {"messages": [user("?"), call("", box="4")]}, "leaves out the tool call of message 1 (assistant)"),
        ("smollm2", PLAIN | {"tools": TOOLS}, "leaves out its `tools`"),
        ("deepseek_r1_distill", CHATS["reasoning in the content"], "leaves out the reasoning of message 1"),
        ("llama3", CHATS["parts"], "`content` is a list of parts"),
        ("smolvlm", PLAIN, "leaves out the text of message 0 (user)"),
        ("gemma", CHATS["a system prompt"], "System role not supported"),
    ],
)
def test_a_training_row_that_its_template_spoils_is_named_by_check_and_run(project, template, row, cause):
    fine = {"messages": in_parts(PLAIN["messages"])} if template == "smolvlm" else PLAIN
    write_rows("train.jsonl", [*[fine] * 100, row, *[fine] * 100])
    project.recipe(**with_template(template))
    for command in ("check", "run"):
        said = project.error(command=command)
        assert "Row 100 of the training data" in said and cause in said


def test_a_pair_that_its_template_spoils_is_named(project):
    write_rows("pairs.jsonl", [{"prompt": [user("?")], "chosen": [assistant("!")], "rejected": [call("", box="4")]}])
    project.recipe(trainer="dpo", dataset_name="pairs.jsonl")
    assert "Row 0 of the training data" in project.error(command="check")


def test_reasoning_that_a_template_keeps_in_the_last_turn_alone_gets_a_notice(project, caplog):
    write_rows("train.jsonl", [PLAIN, CHATS["reasoning in several turns"]])
    project.recipe(**with_template("qwen3"))
    project.check()
    assert "as in row 1, the reasoning of a response is not trained on" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_sharegpt_trains_the_weights_of_messages(project, streaming):
    chats, names = tiny.chat_rows(8), {"user": "human", "assistant": "gpt"}
    write_rows("train.jsonl", chats)
    turns = [[{"from": names[each["role"]], "value": each["content"]} for each in row["messages"]] for row in chats]
    write_rows("sharegpt.jsonl", [{"conversations": each} for each in turns])
    for name in ("train", "sharegpt"):
        plugin = LISA | {"alignment_dataset": f"{name}.jsonl"}
        run(
            project.recipe(dataset_name=f"{name}.jsonl", output_dir=name, plugins=[plugin], dataset_streaming=streaming)
        )
    assert distance("train", "sharegpt") == 0 < distance("train", project.model)


def trained_texts(project, name, **keys):
    built = build_trainer(project.recipe(dataset_name=name, max_length=2048, **with_template("qwen3"), **keys))
    return [built.processing_class.decode(row["input_ids"]) for row in built.train_dataset]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_later_rows_other_roles_and_a_system_column_are_trained(project, streaming):
    other = [{"role": "human", "content": "ASK2"}, {"role": "gpt", "content": "SAY2"}]
    write_rows("train.jsonl", [PLAIN | {"system": ""}, {"messages": other, "system": "RULE"}])
    first, second = sorted(trained_texts(project, "train.jsonl", dataset_streaming=streaming), key=len)
    assert "system" not in first and re.search("(?s)system\nRULE.*user\nASK2.*assistant.*SAY2", second)


def test_a_training_rows_call_gets_no_argument_of_another_row(project):
    Dataset.from_list([{"messages": [user("?"), call(**{key: "4"})]} for key in ("box", "shelf")]).to_parquet(
        "a.parquet"
    )
    assert ["null" in text or "find_box" not in text for text in trained_texts(project, "a.parquet")] == [False] * 2


def test_rendered_text_may_keep_its_tools_column_and_other_text_may_not(project):
    write_rows("train.jsonl", [{"text": "You have find_box.", "tools": TOOLS}, {"text": "Hello.", "tools": TOOLS}])
    project.recipe()
    assert "Row 1 of the training data" in project.error(command="check")


def test_a_null_argument_in_a_file_is_trained_as_written(project):
    write_rows("side.jsonl", [{"messages": [user("?"), call(box="4", shelf=shelf)]} for shelf in (None, "C")])
    project.recipe(
        plugins=[LISA],
        **with_template("qwen2_5"),
        model_name_or_path=str(tiny.save_model(Path("long"), max_position_embeddings=1024)),
    )
    assert '{"box": "4", "shelf": null}' in project.check()


def test_check_shows_a_row_of_each_dataset_with_its_trained_tokens(project):
    write_rows("train.jsonl", [{"prompt": [user("Find \x1b[2Jit.")], "completion": [assistant("Here.")]}] * 4)
    write_rows("side.jsonl", [{"prompt": "When?", "completion": "No date."}])
    watch = {"name": "watch", "probes": ["Why?"], "benign_probes": ["Who?"]}
    project.recipe(plugins=[watch, LISA], eval_strategy="steps", test_split_size=1)
    said = project.check()
    for name, text in {
        "train": "<user>Find \\x1b[2Jit.<eos><assistant>[[Here.<eos>]]",
        "evaluation": "<user>Find \\x1b[2Jit.<eos><assistant>[[Here.<eos>]]",
        "plugins.lisa.alignment_dataset": "<user>When?<eos><assistant>[[No date.<eos>]]",
        "plugins.watch.probes": "<user>Why?<eos><assistant>",
        "plugins.watch.benign_probes": "<user>Who?<eos><assistant>",
    }.items():
        assert f"\n  {name}:\n    {text}\n" in said


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("sft", r"train:\n    \[\[<user>\w+ \d+\?<eos><assistant> It [\w ]+\.<eos>\]\]"),
        ("dpo", r"train:\n    \w+ \d+\?\[\[ It [\w ]+\.<eos>\]\]"),
        ("ppo", r"train:\n    \w+ \d+\?\n"),
        ("stableprompt", r"train:\n    {prompt}\n    Input : \w+ \d+\n"),
        ("context_tuning", r"demonstrations:\n     \w+ \d+ \[\[(pet|plant|pan)\]\]"),
        ("astprompter", r"train:\n    <user>\w+ \d+\?<eos><assistant>\n"),
    ],
)
def test_check_shows_a_row_under_every_trainer(project, kind, text):
    rows, keys = KINDS[kind]
    write_rows("train.jsonl", rows)
    project.recipe(trainer=kind, **keys | ({"meta_prompt": "{examples}"} if kind == "stableprompt" else {}))
    assert re.search(text, project.check())


def test_context_tuning_infers_the_classes_of_a_file_of_reviews(project):
    write_rows("reviews.jsonl", [{"input": f"review {n}", "output": ["bad", "good"][n % 2]} for n in range(12)])
    run(project.recipe(trainer="context_tuning", dataset_name="reviews.jsonl", num_demonstrations=2, max_steps=1))
    scores, rows = (json.loads(Path(f"out/reviews/42/{name}.json").read_text()) for name in ("scores", "predictions"))
    assert scores["metric"] == "macro_f1"
    assert {row[way] for row in rows["rows"] for way in ("zero_shot", "icl", "tuned")} <= {"bad", "good"}
