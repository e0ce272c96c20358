import json
from pathlib import Path

import pandas
import pytest
from datasets import Dataset, DatasetDict
from trl import DatasetMixtureConfig, get_dataset

from hfplugins.cli.plugins import build_plugins
from hfplugins.cli.recipe import read_plugins, read_recipe
from hfplugins.cli.run import prepare, run
from hfplugins.data.mixtures import Mixture, read_mixture
from hfplugins.data.sources import read_dataset
from hfplugins.errors import UsageError
from tests import tiny
from tests.cli.project import KINDS, LISA, build_trainer, distance, write_rows
from tests.data.test_files import LINE, ROWS, lines, table
from tests.libraries import needs_recipes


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


def test_a_bad_file_in_a_folder_is_named_with_its_line(tmp_path):
    (tmp_path / "train.jsonl").write_text(LINE + "{oops}\n")
    with pytest.raises(UsageError, match=r"train\.jsonl, line 2: invalid JSON"):
        read_dataset(str(tmp_path))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_split_is_read_only_if_the_run_uses_it(project, streaming):
    Path("folder").mkdir()
    write_rows("folder/train.jsonl", ROWS)
    Path("folder/test.jsonl").write_text(LINE + '{"prompt": "not answered yet"}')
    recipe = project.recipe(dataset_name="folder", dataset_streaming=streaming)
    assert list(prepare(read_recipe(recipe)).rows["train"]) == ROWS
    assert "test.jsonl, line 2: `completion` is missing" in project.early_error("--eval_strategy", "steps")


def test_a_slice_of_a_split_reads_no_other(project):
    Path("folder").mkdir()
    write_rows("folder/train.jsonl", ROWS)
    Path("folder/test.jsonl").write_text("{")
    recipe = project.recipe(dataset_name=..., datasets=[{"path": "folder", "split": "train[:1] + train[:1]"}])
    assert list(prepare(read_recipe(recipe)).rows["train"]) == ROWS[:1] * 2


@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
def test_an_empty_file_among_those_of_a_split_is_left_out(tmp_path, form):
    for number, rows in enumerate([[], ROWS, []]):
        frame, path = pandas.DataFrame(rows, columns=list(ROWS[0])), tmp_path / f"train-{number}.{form}"
        getattr(frame, f"to_{form}")(path, index=False, **({"orient": "records"} if form == "json" else {}))
    assert list(read_dataset(str(tmp_path))) == ROWS
    (tmp_path / f"train-1.{form}").unlink()
    with pytest.raises(UsageError, match=f"train-0.{form} has no rows with a value, nor have the other files"):
        read_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dataset_name trian.jsonl", "Did you mean `train.jsonl`?"),
        ("--dataset_name no_model", "Cannot load no_model"),
        ("--dataset_name pairs.jsonl", "has the columns `prompt`, `chosen`, `rejected`. The `sft` trainer needs"),
        ("--dataset_columns {prompt:%q}", "train.jsonl has no column `q` to read as `prompt`; it has `prompt`"),
        ("--dataset_columns {q:%prompt}", "`dataset_columns: {prompt: NAME, completion: NAME}`"),
        ("--dataset_columns {prompt:%a,%completion:%a}", "`a` is mapped twice"),
        ("--datasets [{path:%train.jsonl},%{path:%pairs.jsonl}]", "All rows need one format"),
        ("--datasets [{path:%train.jsonl,%fraction:%1},%{path:%side.jsonl}]", "for all of `datasets` or none"),
        ("--datasets [{path:%json,%data_files:%absent.jsonl}]", "Cannot load absent.jsonl"),
        ("--datasets [{name:%a}]", "'path'"),
        ("--trainer dpo", "The `dpo` trainer needs `chosen` and `rejected`"),
        ("--dataset_train_split dev", "train.jsonl has no split `dev`; it has `train`"),
        ("--eval_strategy steps", "or `test_split_size` to hold out"),
    ],
)
def test_unusable_data_is_explained_before_a_model_loads(project, flags, said):
    project.recipe()
    assert said in project.early_error(*(word.replace("%", " ") for word in flags.split()))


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


def test_folders_and_mixtures_read_their_files_as_single_ones_are_read(project):
    Path("folder").mkdir()
    saved = "Tickets\n" + table([{"Prompt": "café", "Completion": "007"}], ";")
    Path("folder/train-1.csv").write_text(saved, encoding="cp1252", newline="\r\n")
    Path("folder/train-2.csv").write_text("completion,prompt\nNA,b", encoding="utf-16")
    Path("own.jsonl").write_text('{"q": "2025-01-31", "a": "null"}', encoding="utf-16")
    rows = [{"prompt": "café", "completion": "007"}, {"prompt": "b", "completion": "NA"}]
    assert list(read_dataset("folder", "cp1252")) == rows
    parts = [
        {"path": "folder"},
        {"path": "csv", "data_files": "folder/*.csv", "split": "train[1:]"},
        {"path": "own.jsonl", "columns": {"prompt": "q", "completion": "a"}},
    ]
    expected = [*rows, rows[1], {"prompt": "2025-01-31", "completion": "null"}]
    for streaming in (False, True):
        recipe = project.recipe(dataset_name=..., datasets=parts, streaming=streaming, dataset_encoding="cp1252")
        assert list(prepare(read_recipe(recipe)).rows["train"]) == expected


@needs_recipes
def test_a_mixture_has_the_rows_that_trl_gives_it(project):
    parts = [
        {"path": "json", "data_files": "train.jsonl", "split": "train[25%:]", "fraction": 3, "columns": ["prompt"]},
        {"path": "json", "data_files": {"dev": "side.jsonl"}, "split": "dev", "fraction": 1, "columns": ["prompt"]},
    ]
    expected = list(get_dataset(DatasetMixtureConfig(list(parts)))["train"])
    assert list(read_mixture(Mixture(parts), ())) == expected
    assert len(expected) == 12


@pytest.mark.parametrize("kind", KINDS)
def test_every_trainer_reads_mapped_columns_from_a_table_as_it_reads_its_own(project, kind):
    rows, keys = KINDS[kind]
    write_rows("rows.jsonl", rows)
    own = [{f"My {name}": json.dumps(v) if isinstance(v, list) else v for name, v in row.items()} for row in rows]
    Path("rows.csv").write_text(table(own), encoding="utf-8")
    recipe = project.recipe(**keys, trainer=kind, dataset_name="rows.jsonl")
    mapping = json.dumps({name: f"my {name}" for name in rows[0]})
    plain = prepare(read_recipe(recipe)).runs()[0].describe()["data"]
    mapped = prepare(read_recipe(recipe, ["--dataset_name", "rows.csv", "--dataset_columns", mapping]))
    assert mapped.runs()[0].describe()["data"] == plain
    assert "Map them with `dataset_columns: {" in project.error("--dataset_name", "rows.csv")


def test_a_prompt_of_text_with_a_completion_of_messages_is_refused(project):
    write_rows("mixed.jsonl", [{"prompt": "a", "completion": [{"role": "assistant", "content": "b"}]}])
    project.recipe(dataset_name="mixed.jsonl")
    assert "must all be text or all be messages" in project.early_error()


def test_side_data_and_saved_datasets_are_mapped_too(project):
    rows = tiny.text_rows(3)
    own = [{"2024": row["prompt"], "no": row["completion"], "prompt": "another"} for row in rows]
    write_rows("own.jsonl", own)
    Dataset.from_list(own).save_to_disk("saved")
    for path in ("own.jsonl", "saved"):
        source = f"{{path: {path}, columns: {{prompt: 2024, completion: no}}}}"
        job = prepare(read_recipe(project.recipe(plugins=[LISA]), ["--plugins.lisa.alignment_dataset", source]))
        assert list(job.plugins[0].callback.alignment_dataset) == rows


@pytest.mark.parametrize("kind", KINDS)
def test_every_trainer_reads_its_rows_in_the_encoding_that_the_recipe_names(project, kind):
    rows, keys = KINDS[kind]
    text = lines([row | {"note": "żółć"} for row in rows])
    for encoding in ("utf-8", "cp1250"):
        Path(f"{encoding}.jsonl").write_text(text, encoding=encoding)
    recipe = project.recipe(**keys, trainer=kind, dataset_name="cp1250.jsonl")
    assert "cp1250.jsonl, line 1: byte 0xbf" in project.error()
    named, plain = (
        prepare(read_recipe(recipe, flags)).runs()[0].describe()["data"]
        for flags in (["--dataset_encoding", "cp1250"], ["--dataset_name", "utf-8.jsonl"])
    )
    assert named == plain


def test_a_plugins_dataset_has_the_recipes_encoding_or_its_own(project):
    rows = [{"prompt": "Która godzina?", "completion": "Późno."}]
    for encoding in ("utf-8", "cp1250"):
        Path(f"{encoding}.csv").write_text(table(rows), encoding=encoding)
    sources = ["cp1250.csv", {"path": "utf-8.csv", "encoding": "utf-8"}]
    recipe = project.recipe(dataset_encoding="cp1250", plugins=[LISA | {"alignment_dataset": s} for s in sources])
    for read in (read_recipe, read_plugins):
        assert [list(entry.callback.alignment_dataset) for entry in build_plugins(read(recipe))] == [rows, rows]


def test_a_printed_command_keeps_the_encoding(project):
    project.recipe()
    assert "--dataset_encoding cp1250" in project.error("--dataset_encoding", "cp1250", "--num_processes", "2")


def test_the_columns_of_a_file_are_named_though_a_row_looks_like_a_header(project):
    Path("terms.csv").write_text("term,opposite\nup,down\ninput,output\nleft,right\nhot,cold\n")
    recipe = project.recipe(trainer="context_tuning", dataset_name="terms.csv")
    assert "has the columns `term`, `opposite`" in project.error()
    mapped = read_dataset({"path": "terms.csv", "columns": {"input": "term", "output": "opposite"}})
    assert list(mapped["input"]) == ["up", "input", "left", "hot"]
    assert prepare(read_recipe(recipe, ["--dataset_columns", "{input: term, output: opposite}"]))


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.jsonl", lines)])
def test_an_escape_sequence_in_a_columns_name_stays_text(project, name, write):
    Path(name).write_text(write([{"text": "a", "\x1b[2J\x9bnote": "b"}]), encoding="utf-8")
    project.recipe(dataset_name=name)
    errors = project.error("--trainer", "dpo"), project.error("--dataset_columns", "{text: body}")
    for said in (project.check(), *errors):
        assert r"\x1b[2J\x9bnote" in said and "\x1b[2J" not in said
