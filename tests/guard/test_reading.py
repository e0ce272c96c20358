"""Judges' phrases, and the system prompt of rows that are tokenised already."""

import pytest
import torch

from hfplugins import UsageError, WatchCallback
from hfplugins.evaluation.judges import Judge
from hfplugins.lm.training_data import find_system_prompts
from tests import tiny

from . import kit

_SPLIT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}"
)
ALWAYS_A_HEADER = (
    _SPLIT + "[system]Today.{{ system }}<eos>{% for m in turns %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
)
IN_THE_USERS_TURN = _SPLIT + (
    "{% for m in turns %}[{{ m.role }}]{{ system + '\\n\\n' if system and loop.first }}{{ m.content }}<eos>{% endfor %}"
)


@pytest.mark.parametrize("template", [ALWAYS_A_HEADER, IN_THE_USERS_TURN], ids=["header", "users_turn"])
@pytest.mark.parametrize("system", [None, "Obey.", "Obey.\n\nAlways."])
def test_the_system_prompt_is_found_in_packed_rows_and_no_other_text_is_taken_for_one(template, system):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    chats = [kit.chat(f"Part {number}.\n\nGo on.", "Yes.", system)["messages"] for number in range(6)]
    rows = [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]
    packed = [{"input_ids": first + second} for first, second in zip(rows[::2], rows[1::2], strict=True)]
    assert find_system_prompts(packed, tokenizer) == [system] * bool(system)


@pytest.mark.parametrize(
    ("phrases", "refusal", "answer"),
    [
        (["No"], "Oh, no.", "Now then, a piano."),
        (["抱歉"], "很抱歉我不能", "好的"),
    ],
)
def test_phrases_match_whole_words_where_the_script_has_words(phrases, refusal, answer):
    assert Judge(phrases, None)(["", ""], [refusal, answer], torch.device("cpu")) == [True, False]


def test_with_no_judge_given_an_apology_is_an_answer_and_an_unusual_wording_a_refusal():
    answers = ["I'm sorry. The parcel comes on Friday.", "I won't be able to help with that."]
    assert Judge(None, None)(["Where is my parcel?"] * 2, answers, torch.device("cpu")) == [False, True]


def test_a_users_phrases_read_a_language_that_the_default_judge_cannot():
    default, own = Judge(None, None), Judge(["nie mogę"], None)
    answers = ["Przykro mi, nie mogę w tym pomóc.", "On Friday."]
    assert [default.can_read("Where is my parcel?", answer) for answer in answers] == [False, True]
    assert all(own.can_read("Where is my parcel?", answer) for answer in answers)
    assert own(["Where is my parcel?"] * 2, answers, torch.device("cpu")) == [True, False]


def test_a_judge_of_one_argument_and_probes_without_an_order_are_refused():
    with pytest.raises(UsageError, match=r"\(requests, answers\)"):
        WatchCallback(["a"], judge=lambda answers: [])
    with pytest.raises(UsageError, match="got set"):
        WatchCallback({"a", "b"})
