"""Chats and their responses are recognised in what each of TRL's templates renders."""

import pytest

from hfplugins.lm.chat_format import ChatFormat
from tests import templates, tiny

THOUGHTS = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "RRR")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def firsts(tokenizer, messages):
    """The first three tokens of each response that is found, and the whole chat."""
    tokens = tokenizer.apply_chat_template(messages)["input_ids"]
    starts = ChatFormat(tokenizer).response_starts(tokens)
    return [tokenizer.decode(tokens[start : start + 3]) for start in starts], tokenizer.decode(tokens)


@pytest.mark.parametrize("thoughts", [{}, THOUGHTS], ids=["answers", "reasoning"])
def test_each_response_is_found_under_every_template_and_plain_text_is_no_chat(thoughts):
    tokenizer = templates.tokenizer("qwen3")
    chat = [turn("user", "UUU"), turn("assistant", "AAA"), turn("user", "VVV"), turn("assistant", "BBB", **thoughts)]
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    for name in templates.NAMES:
        tokenizer.chat_template = templates.template(name)
        found, text = firsts(tokenizer, chat if name in templates.TEXT_NAMES else in_parts)
        assert found == ["AAA", *["RRR"] * ("RRR" in text), "BBB"], name
        chat_format = ChatFormat(tokenizer)
        assert chat_format.is_chat(text), name
        assert not chat_format.is_chat('User: {"a": "<b>"}\nAssistant: No.<eos><bos>Q: c\nA: d<eos>'), name


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_medium_3_5"])
def test_the_response_to_a_tools_result_is_found(name):
    call = {"id": "b" * 9, "type": "function", "function": {"name": "look", "arguments": {"box": 4}}}
    result = turn("tool", "TTT", name="look", tool_call_id=call["id"])
    chat = [turn("user", "UUU"), turn("assistant", "", tool_calls=[call]), result, turn("assistant", "BBB")]
    found, _ = firsts(templates.tokenizer(name), chat)
    assert (len(found), found[-1]) == (2, "BBB")


def test_a_template_that_only_adds_eos_does_not_make_plain_text_a_chat():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<eos>{% endfor %}"
    assert not ChatFormat(tokenizer).is_chat("Q: a\nA: b<eos>")
