import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st

from hfplugins.cli.data import read_dataset
from hfplugins.cli.run import build_trainer, run
from hfplugins.core.errors import UsageError
from tests import tiny
from tests.cli.project import distance, write_rows

ROWS = [{"prompt": 'Two\nlines, "café"', "completion": "007"}, {"prompt": "a\u2028b", "completion": "None"}]
LINE = '{"prompt": "a", "completion": "b"}\n'


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(ROWS)),
        ("a.JSONL", "\n" + lines(ROWS).replace("}\n", "}\n \n")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", lines(ROWS)),
        ("a.csv", table(ROWS) + "\n,\n"),
        ("a.csv", "sep=;\n" + table(ROWS, ";")),
        ("a.csv", 'prompt, completion\n"Two\nlines, ""café""", 007\na\u2028b, "None"'),
        ("a.tsv", table(ROWS, "\t")),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert list(read_dataset(str(tmp_path / name))) == ROWS


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1).filter(str.strip)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.fixed_dictionaries({"prompt": TEXT, "completion": TEXT}), min_size=1, max_size=4))
def test_any_text_comes_back_as_written(rows):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in [("a.jsonl", lines(rows)), ("a.csv", table(rows))]:
            Path(folder, name).write_text(text, encoding="utf-8")
            assert list(read_dataset(f"{folder}/{name}")) == rows


def test_messages_keep_their_own_keys(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "track", "arguments": {"order": 7}}]}
    rows = [{"messages": [{"role": "user", "content": "12"}, call]}, *tiny.chat_rows(1)]
    write_rows(tmp_path / "a.jsonl", rows)
    assert list(read_dataset(str(tmp_path / "a.jsonl"))) == rows


def test_parquet_and_folders_give_the_same_rows(tmp_path):
    rows = Dataset.from_list(ROWS)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    DatasetDict(test=rows.select([0]), train=rows).save_to_disk(tmp_path / "splits")
    for suffix, write in [("jsonl", lines), ("csv", table)]:
        (tmp_path / suffix).mkdir()
        (tmp_path / suffix / f"train.{suffix}").write_text(write(ROWS), encoding="utf-8")
        (tmp_path / suffix / f"test.{suffix}").write_text(write(ROWS[:1]), encoding="utf-8")
    for name in ("a.parquet", "saved", "splits", "jsonl", "csv"):
        assert list(read_dataset(str(tmp_path / name))) == ROWS, name


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", "\n \n", " has no rows"),
        ("a.json", "[]", " has no rows"),
        ("a.csv", "prompt,completion\n", " has no rows"),
        ("a.jsonl", LINE.encode() + b'{"prompt": "caf\xe9"}', ", line 2: byte 0xe9 is not valid UTF-8"),
        ("a.jsonl", LINE.encode("utf-16-le"), " holds NUL bytes"),
        ("a.jsonl", LINE + '\n{"prompt": "a",\n' + LINE, ", line 3: invalid JSON"),
        ("a.jsonl", LINE + '{"prompt": "cut sh', ", line 2: invalid JSON (Unterminated string"),
        ("a.jsonl", LINE + '"text"', ", line 2: a row must be a JSON object"),
        ("a.jsonl", LINE + '{"prompt": "a", "completion": 4}', ", line 2: `completion` is a number here, but text on"),
        ("a.jsonl", LINE + '{"prompt": "a"}', ", line 2: `completion` is missing or null, but line 1 has it"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', ", line 2: `text` is missing or null"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', ", line 1: `prompt` appears twice"),
        ("a.jsonl", LINE + LINE.replace("b", r"\ud83d"), ", line 2: a string holds half of a surrogate pair"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', ", line 1: `messages` has a message without `content`"),
        ("a.jsonl", '{"messages": [{"role": "User", "content": "a"}]}', ", line 1: `messages` has the role 'User'"),
        ("a.json", f"[{LINE},{LINE}", ", line 3: the array is not closed"),
        ("a.json", f"[{LINE}]\n[{LINE}]", ", line 3: more follows the array"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', ", line 4: 3 value(s), but the header has 2"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d', ", line 2: unexpected end of data"),
        ("a.csv", "prompt,completion\na,", ", line 2: `completion` is empty"),
        ("a.csv", "prompt,prompt\na,b", ", line 1: the header has `prompt` more than once"),
        ("a.csv", "prompt,completion\na,b\nprompt,completion", ", line 3: this row repeats the header"),
        ("a.csv", "messages\n[]", ", line 2: `messages` must be a list of messages"),
        ("a.parquet", LINE, " is not a readable Parquet file"),
        ("a.xlsx", LINE, " has an unknown format"),
    ],
)
def test_a_bad_file_is_named_with_the_line_and_the_cause(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError) as refusal:
        read_dataset(str(tmp_path / name))
    assert f"{tmp_path / name}{said}" in str(refusal.value)


def test_a_bad_file_in_a_folder_is_named_with_its_line(tmp_path):
    (tmp_path / "train.jsonl").write_text(LINE + "{oops}\n")
    with pytest.raises(UsageError, match=r"train\.jsonl, line 2: invalid JSON"):
        read_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dataset_name trian.jsonl", "Did you mean `train.jsonl`?"),
        ("--dataset_name no_model", "Cannot load no_model"),
        ("--dataset_name pairs.jsonl", "has the columns `prompt`, `chosen`, `rejected`. The `sft` trainer needs"),
        ("--trainer dpo", "The `dpo` trainer needs `chosen` and `rejected`"),
        ("--dataset_train_split dev", "train.jsonl has no split `dev`; it has `train`"),
        ("--eval_strategy steps", "or `test_split_size` to hold out"),
    ],
)
def test_unusable_data_is_explained_before_a_model_loads(project, flags, said):
    project.recipe()
    assert said in project.early_error(*flags.split())


@pytest.mark.parametrize(
    "keys", [{}, {"dataset_name": ..., "datasets": [{"path": "json", "data_files": "train.jsonl"}]}]
)
def test_the_held_out_rows_follow_from_the_seed(project, keys):
    recipe = project.recipe(eval_strategy="steps", test_split_size=4, **keys)
    first, other, again = (build_trainer(recipe, ["--seed", seed]) for seed in "121")
    held_out = set(first.eval_dataset["prompt"])
    assert held_out == set(again.eval_dataset["prompt"]) != set(other.eval_dataset["prompt"])
    assert len(first.train_dataset) == 8
    assert not held_out & set(first.train_dataset["prompt"])


def test_a_streamed_file_trains_like_the_file_read_in_order(project):
    recipe = project.recipe(train_sampling_strategy="sequential")
    run(recipe)
    assert not isinstance(run(recipe, ["--dataset_streaming", "--output_dir", "streamed"]).train_dataset, Dataset)
    assert distance("out", "streamed") == 0
