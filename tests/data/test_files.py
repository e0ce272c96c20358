import csv
import io
import json
import multiprocessing
import os
import tempfile
import tracemalloc
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfplugins.data import files as data_files
from hfplugins.data import json_rows
from hfplugins.data.sources import read_dataset
from hfplugins.errors import UsageError
from tests import tiny
from tests.cli.project import write_rows
from tests.crashes.damage import zero_middle

ROWS = [{"prompt": 'Two\nlines, "café"', "completion": "007"}, {"prompt": "a\u2028b", "completion": "None"}]
NAMED = {"name": "a", "role": "user", "content": "b"}
LINE = '{"prompt": "a", "completion": "b"}\n'


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(ROWS)),
        ("a.JSONL", "\n" + lines(ROWS).replace("}\n", "}\n \n")),
        ("a.ndjson", lines(ROWS[:1]) + "\ufeff" + lines(ROWS[1:])),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", lines(ROWS)),
        ("a.csv", table(ROWS) + "\n,\n"),
        ("a.csv", "sep=;\n" + table(ROWS, ";")),
        ("a.csv", 'prompt, completion\n"Two\nlines, ""café""", 007\na\u2028b, "None"'),
        ("a.tsv", table(ROWS, "\t")),
        ("a.tsv", table(ROWS, "\t").replace("007", '"007"')),
        ("a.tsv", table(ROWS, ";")),
        ("a.txt", table(ROWS, "\t")),
        ("a.txt", "Tickets\n" + table(ROWS)),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert list(read_dataset(str(tmp_path / name))) == ROWS


def written(folder, name, content, encoding="utf-8", newline="\n"):
    path = Path(folder, name)
    path.write_bytes(content if isinstance(content, bytes) else content.replace("\n", newline).encode(encoding))
    return str(path)


def seeded(count):
    return settings(derandomize=True, max_examples=count, deadline=None, database=None)


def pairs(text):
    tempting = st.sampled_from(["007", "NA", "null", "1,5", "1e5", "True", "2025-01-31", "[1]", " a", "a;b", "text"])
    cell = tempting | text.filter(str.strip)
    return st.lists(st.fixed_dictionaries({"prompt": cell, "completion": cell}), min_size=1, max_size=4)


ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"))
WESTERN = st.lists(st.sampled_from(["é ", "Größe", "“a”", "5 €", *' ,;\t|"\na'])).map("".join)


@seeded(100)
@given(
    saved=st.tuples(pairs(ANY_TEXT), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    | st.tuples(pairs(WESTERN), st.just("cp1252")),
    form=st.sampled_from(["a.jsonl", "a.json", "a.parquet", "a.tsv", *(f"a{mark}.csv" for mark in ",;|")]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from(["", "\n\n", "Tickets\n\n", "Tickets, March; draft\nSecond line\n"]),
)
def test_any_text_comes_back_as_written_from_any_kind_of_file(saved, form, newline, case, title):
    rows, encoding = saved
    own = [{case(name): value for name, value in row.items()} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        if form == "a.parquet":
            pandas.DataFrame(own).to_parquet(path := f"{folder}/{form}")
        else:
            text = {"a.jsonl": lines(own), "a.json": json.dumps(own, indent=1, ensure_ascii=False)}.get(form)
            text = text or title + table(own, "\t" if form == "a.tsv" else form[1]) + "\n"
            path = written(folder, "a" + Path(form).suffix, text, encoding, newline)
        assert list(read_dataset(path, "cp1252" if encoding == "cp1252" else None)) == rows


SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, "12", "null", "a"])
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.sampled_from("ab"), v), max_leaves=6
)


@seeded(100)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.booleans())
def test_nested_values_come_back_wherever_the_pieces_and_batches_end(values, piece, as_array):
    rows = [{"text": "é\n", "more": {"value": value}} for value in values]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as sizes:
        sizes.setattr(json_rows, "CHUNK", piece)
        sizes.setattr(data_files, "_BATCH_ROWS", 1)
        path = written(folder, "a.json", json.dumps(rows) if as_array else lines(rows))
        assert json.dumps(list(read_dataset(path))).replace(".0", "") == json.dumps(rows)


@seeded(100)
@given(st.sampled_from([("a.jsonl", lines(ROWS)), ("a.csv", table(ROWS))]), st.integers(0, 40), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_named_with_its_line(sample, place, damage):
    name, content = sample[0], sample[1].encode()
    with tempfile.TemporaryDirectory() as folder:
        path = written(folder, name, content[:place] + damage + content[place + 1 :])
        try:
            assert "a\u2028b" in [value for row in read_dataset(path) for value in row.values()]
        except UsageError as error:
            assert str(error).startswith(f"{path}, line ")


def test_a_line_of_text_that_quotes_names_of_columns_is_no_header(tmp_path):
    (path := tmp_path / "a.txt").write_text('When?\nSwap "prompt" and "completion"\nWhy?')
    assert [row["text"] for row in read_dataset(str(path))] == path.read_text().split("\n")


def test_a_title_is_skipped_with_a_notice(tmp_path, caplog):
    path = written(tmp_path, "a.csv", "Tickets;\n;\nticket;team\n1,5 €;NA\n")
    assert list(read_dataset(path)) == [{"ticket": "1,5 €", "team": "NA"}]
    assert f"{path}: the header is on line 3" in caplog.text


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "Größe"), ("cp1250", "Żółć"), ("mac_roman", "Crème")])
@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.jsonl", lines)])
def test_a_code_page_is_never_guessed_and_is_read_when_it_is_named(tmp_path, encoding, text, name, write):
    rows = [{"text": "plain"}] * 3000 + [{"text": text}]
    path = written(tmp_path, name, write(rows), encoding, "\r\n")
    line = len(write(rows).splitlines())
    with pytest.raises(UsageError, match=f"{name}, line {line}: byte .* `dataset_encoding: cp1252`"):
        read_dataset(path)
    assert list(read_dataset(path, encoding)) == rows
    assert list(read_dataset({"path": path, "encoding": encoding}, "cp437")) == rows


def test_an_encoding_that_does_not_fit_the_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"a\.jsonl is not utf-16"):
        read_dataset(written(tmp_path, "a.jsonl", LINE + " "), "utf-16")


@pytest.mark.parametrize(("name", "text"), [("a.txt", 'Hi, "you"\n\n 12\n'), ("a.json", '["Hi, \\"you\\"", " 12"]')])
def test_lines_of_text_and_a_list_of_strings_are_rows(tmp_path, name, text):
    assert list(read_dataset(written(tmp_path, name, text))) == [{"text": 'Hi, "you"'}, {"text": " 12"}]


def test_numbers_that_are_read_as_text_stay_as_written(tmp_path):
    numbers = ["7", "0.30", "1e3", "98765432109876543"]
    text = "".join(f'{{"output": {n}, "options": [1, {n}], "label": 4, "score": 0.3}}\n' for n in numbers)
    rows = [{"output": n, "options": ["1", n], "label": 4, "score": 0.3} for n in numbers]
    assert list(read_dataset(written(tmp_path, "a.jsonl", text))) == rows


def test_a_long_number_beside_a_fraction_keeps_its_digits(tmp_path):
    rows = [{"text": "a", "id": number} for number in (98765432109876543, 0.5)]
    assert list(read_dataset(written(tmp_path, "a.jsonl", lines(rows)))) == rows


def nested(value, levels):
    return nested([value], levels - 1) if levels else value


@pytest.mark.timeout(30)
def test_a_column_is_read_quickly_up_to_the_limit_of_nesting_and_refused_past_it(tmp_path):
    rows = [{"text": "a", "deep": nested(value, 32)} for value in (1, "b")]
    assert list(read_dataset(written(tmp_path, "a.jsonl", lines(rows))).map(lambda row: row)) == rows
    past = [{"text": "a", "deep": nested(1, 33)}]
    pandas.DataFrame(past).to_parquet(tmp_path / "b.parquet")
    for path in (written(tmp_path, "b.jsonl", lines(past)), str(tmp_path / "b.parquet")):
        with pytest.raises(UsageError, match=r"nested too deeply\. The limit is 32 levels"):
            read_dataset(path)


@pytest.mark.parametrize(
    ("name", "text", "column", "expected"),
    [
        ("a.csv", '"Notes, misc",prompt,completion\nx,def f():,    return 1\n', "completion", ["    return 1"]),
        ("a.csv", "Format:,text,\nprompt,completion,id\na,b,1\n", "completion", ["b"]),
        ("a.csv", "Prompt,chosen,rejected\na,b,c\n", "prompt", ["a"]),
        ("a.csv", 'input_ids,assistant_masks\n"[5,6]","[0,1]"\n', "assistant_masks", [[0, 1]]),
        ("a.csv", table([{"prompt": json.dumps([NAMED])}]), "prompt", [[NAMED]]),
        ("a.csv", table([{"prompt": '[{"name": "a", "role": "b"}]'}]), "prompt", ['[{"name": "a", "role": "b"}]']),
        ("a.tsv", 'prompt\tcompletion\nA 12" "pizza"\tb\n', "prompt", ['A 12" "pizza"']),
        ("a.tsv", '"prompt"\t"id"\n"a"\t1\n', "prompt", ["a"]),
        ("a.jsonl", '{"output": 1.5}\n{"output": NaN}', "output", ["1.5", None]),
        ("a.jsonl", '{"text": "a", "id": 1}\n{"text": "b", "id": "2b"}\n', "id", [1, "2b"]),
    ],
)
def test_a_column_is_read_as_it_was_meant(tmp_path, name, text, column, expected):
    assert list(read_dataset(written(tmp_path, name, text))[column]) == expected


@pytest.mark.parametrize("text", ["ticket,team\na,input\nb,c", "ticket\na;b\nc", "text\na;b\nc;d"])
def test_a_header_is_not_taken_for_a_title(tmp_path, text):
    assert list(read_dataset(written(tmp_path, "a.csv", text))) == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_in_cells_are_read_where_a_list_is_meant(tmp_path, write):
    chat = [{"role": "user", "content": 'It\'s "late"\n'}, {"role": "assistant", "content": "007"}]
    rows = [{"messages": chat, "chosen": chat[1:], "options": ["007", "a|b"], "input_ids": [1, 2], "prompt": "[1]"}]
    cells = [{name: write(value) if isinstance(value, list) else value for name, value in rows[0].items()}]
    assert list(read_dataset(written(tmp_path, "a.csv", table(cells, ";")))) == rows


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Every file counts as large."""
    monkeypatch.setattr(data_files, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def test_a_large_file_is_converted_once_and_again_when_any_byte_changes(tmp_path, cache, caplog):
    path = written(tmp_path, "a.csv", "Menu\n\ntext\ncafé 1")
    (copy,) = (Path(file["filename"]) for file in read_dataset(path).cache_files)
    made, stamp = copy.stat().st_ino, os.stat(path).st_mtime_ns
    caplog.clear()
    assert list(read_dataset(path).map(lambda row: row)) == [{"text": "café 1"}]
    assert (copy.stat().st_ino, "taken for a title" in caplog.text) == (made, True)
    os.utime(written(tmp_path, "a.csv", "Menu\n\ntext\ncafé 2"), ns=(stamp, stamp))
    assert list(read_dataset(path).map(lambda row: row)) == [{"text": "café 2"}]
    assert list(read_dataset({"path": path, "columns": {"prompt": "text"}})) == [{"prompt": "café 2"}]
    assert list(read_dataset(path, "cp1252")) != [{"text": "café 2"}]


def test_a_damaged_copy_of_a_large_file_is_made_again(tmp_path, cache):
    path = written(tmp_path, "a.csv", "text\n" + (text := "long " * 2000 + "row"))
    (copy,) = (Path(file["filename"]) for file in read_dataset(path).cache_files)
    zero_middle(copy)
    assert list(read_dataset(path)) == [{"text": text}]


def test_a_conversion_that_fails_leaves_nothing_to_be_read(tmp_path, cache):
    pandas.DataFrame({"text": ["a"] * 1500 + [None]}).to_parquet(tmp_path / "a.parquet")
    for _ in range(2):
        with pytest.raises(UsageError, match=r"a\.parquet, row 1501: `text` is missing or null"):
            read_dataset(str(tmp_path / "a.parquet"))
    assert not list(cache.glob("*/*/*"))


def _convert(path):
    rows = read_dataset(path)
    return len(rows), os.stat(rows.cache_files[0]["filename"]).st_ino


def test_processes_that_read_a_large_file_at_once_share_one_copy(tmp_path, cache):
    path = written(tmp_path, "a.jsonl", LINE * 5000)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert set(pool.map(_convert, [path] * 3, chunksize=1)) == {(5000, next(cache.rglob("*.arrow")).stat().st_ino)}


@pytest.mark.parametrize(("name", "write"), [("a.json", json.dumps), ("a.csv", table)])
def test_a_large_file_is_never_held_whole(tmp_path, cache, monkeypatch, name, write):
    monkeypatch.setattr(data_files, "_BATCH_ROWS", 100)
    monkeypatch.setattr(json_rows, "CHUNK", 2**15)
    path = written(tmp_path, name, write([{"text": "word " * 100}] * 6000))
    tracemalloc.start()
    try:
        rows, peak = read_dataset(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == 6000
    assert peak < os.path.getsize(path) / 2


def test_messages_keep_their_own_keys(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "track", "arguments": {"order": 7}}]}
    rows = [{"messages": [{"role": "user", "content": "12"}, call]}, *tiny.chat_rows(1)]
    write_rows(tmp_path / "a.jsonl", rows)
    assert list(read_dataset(str(tmp_path / "a.jsonl"))) == rows


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", "\n \n", " has no rows"),
        ("a.json", "[]", " has no rows"),
        ("a.csv", "prompt,completion\n", " has no rows"),
        ("a.jsonl", "text\né\n".encode() + b"caf\xe9", ", line 3: byte 0xe9 is not valid utf-8"),
        ("a.csv", b"text\n\xcf\xf0\xe8\xe2\xe5\xf2", ", line 2: byte 0xcf is not valid utf-8"),
        ("a.csv", "text\na".encode("utf-8-sig") + b"\xe9 ", ", line 2: byte 0xe9 is not valid utf-8"),
        ("a.csv", "text\na".encode("utf-16")[:-1], ", line 2: byte 0x61 is not valid utf-16"),
        ("a.csv", "```csv\ntext\na\n```", ", line 1: this is a Markdown fence"),
        ("a.csv", "Prompt,PROMPT\na,b", ", line 2: `Prompt`, `PROMPT` could each be `prompt`"),
        ("a.csv", "Title\n\nprompt,completion\na,b,c", ", line 4: 3 value(s)"),
        ("a.csv", "input,options\na,['b' 'c']", ", line 2: `options` begins as a list and is none"),
        ("a.tsv", 'prompt\n[{"role": "user", "content": "cut', ", line 2: `prompt` begins as a list and is none"),
        ("a.jsonl", '{"id": 123456789012345678901}', ", line 1: the number 123456789012345678901 is too large"),
        pytest.param("a.jsonl", '{"a": ' + "[" * 10**6, ", line 1: the row is nested too deeply", id="nested"),
        ("a.csv", "text\na\nb\0\0", ", line 3: a NUL byte"),
        ("a.csv", "PK\3\4\0\0", ", line 1: a NUL byte"),
        ("a.txt", "a\nb\0\0", ", line 2: a NUL byte"),
        ("a.csv", "text\n\ufffd\n".encode() + b"\xe9", ", line 3: byte 0xe9"),
        (
            "a.csv",
            "en,de\nin,ein\nprompt,completion\nb,c",
            ", line 3: this looks like the header, but line 1 has the columns `en`, `de`",
        ),
        ("a.csv", "word, kind\ncat, noun\nprompt,completion\na,b", ", line 3: this looks like the header, but line 1"),
        ("a.csv", "word\ncat\n\ntext\ndog", ", line 4: this looks like the header, but line 1"),
        ("a.csv", ",en,de\n0,a,b\n1,prompt,completion\n2,c,d", ", line 3: this looks like the header, but line 1"),
        ("a.tsv", 'prompt\tcompletion\n"No, never"\ta\nb\tYes, do', ", line 2: these quotes may be part of"),
        ("a.csv", "word\nup\ntext\nleft", ", line 3: this looks like the header, but line 1 has the columns `word`"),
        ("a.csv", "Format:,text\nprompt,completion\na,b", ", line 2: this looks like the header, but line 1"),
        ("a.tsv", 'prompt\tcompletion\na\tb\n"Soon" is vague\tc', ", line 3: '\t' expected after"),
        ("a.tsv", 'prompt\tcompletion\na\tb\n"Soon"\tc', ", line 3: these quotes may be part of the text"),
        ("a.tsv", 'prompt\tcompletion\nSay hi\t"Hi\n\nq\ta\nsize?\t12"', ", line 2: these quotes may be part of"),
        ("a.tsv", 'prompt\tcompletion\n"Open\ta\nb\tc', ", line 2: unexpected end of data"),
        ("a.json", '["a",\n{"text": "b"}]', ", line 2: a row must be a string"),
        ("a.json", "[\n[{}]]", ", line 2: a row must be a JSON object"),
        ("a.csv", "\x1b[2Ja,\x1b[2Ja\nb,c", ", line 1: the header has `\\x1b[2Ja` more than once"),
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
