"""Long rows: a chat costs work in proportion to its length, and what is past a limit is refused before the work."""

import pytest

from hfplugins import LisaCallback
from hfplugins.errors import UsageError
from hfplugins.lm import tokenization
from hfplugins.lm.rows import MAX_ROW_CHARACTERS, as_chat
from hfplugins.lm.tokenization import tokenize_row
from tests import templates, tiny
from tests.training import trainer


def chat(exchanges):
    turns = (
        {"role": role, "content": f"{role[0]}{number:03}"}
        for number in range(exchanges)
        for role in ("user", "assistant")
    )
    return {"messages": list(turns)}


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self.characters, self._tokenizer = 0, tokenizer

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def __call__(self, text, **options):
        self.characters += len(text)
        return self._tokenizer(text, **options)


def test_ten_times_the_exchanges_are_ten_times_the_work():
    short, long = Counting(tiny.tokenizer()), Counting(tiny.tokenizer())
    tokenize_row(chat(50), short)
    (row,) = tokenize_row(chat(500), long)
    assert long.characters < 11 * short.characters
    trained = long.decode([label for label in row["labels"] if label != -100])
    assert trained == "".join(f"a{number:03}<eos>" for number in range(500))


@pytest.mark.parametrize("name", templates.TEXT_NAMES)
def test_a_long_chat_has_the_rows_that_rendering_it_up_to_each_turn_gives(name, monkeypatch):
    def outcome(short_chat):
        monkeypatch.setattr(tokenization, "_SHORT_CHAT", short_chat)
        try:
            return tokenize_row(chat(3), tokenizer)
        except UsageError as error:
            return str(error)

    tokenizer = templates.tokenizer(name)
    assert outcome(0) == outcome(3)


def test_a_template_that_rewrites_turns_has_a_limit_that_is_found_early():
    tokenizer = Counting(templates.tokenizer("qwen3"))
    with pytest.raises(UsageError, match=r"it has 500 responses. The limit is 200 with this chat template"):
        tokenize_row(chat(500), tokenizer)
    assert tokenizer.characters < 2000


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_row_of_ten_megabytes_is_refused_before_it_is_tokenised(tmp_path, is_chat, monkeypatch):
    row = {"prompt": "Hi", "completion": "a" * 10**7}
    rows = [*tiny.chat_rows(1), as_chat(row)] if is_chat else [*tiny.text_rows(1), row]
    built, kind = trainer(tmp_path, LisaCallback(rows)), type(tiny.tokenizer())
    encode = kind.__call__

    def short_texts_only(self, text=None, **options):
        assert len(text or "") <= MAX_ROW_CHARACTERS
        return encode(self, text, **options)

    monkeypatch.setattr(kind, "__call__", short_texts_only)
    with pytest.raises(UsageError, match=r"Row 1 of `alignment_dataset`.*characters, and the limit is 1,000,000"):
        built.train()
