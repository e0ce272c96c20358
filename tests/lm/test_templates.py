"""The common shapes of chat, through every template that TRL ships."""

import re
from contextlib import suppress
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hfplugins.errors import UsageError
from hfplugins.lm.tokenization import prompt_tokens, tokenize_row
from tests import templates, tiny
from tests.chats import CHATS, TOOLS, assistant, call, in_parts, result, system, user

TOKENIZER = tiny.tokenizer()
# So many templates must take each shape. Of the others, the test shows that they refuse it or lose a part of it.
LEAST_TAKEN = {
    "one exchange": len(templates.NAMES),
    "parts": len(templates.NAMES),
    "a system prompt": 100,
    "a greeting": 90,
    "a call": 70,
    "words beside a call": 65,
    "reasoning in several turns": 45,
    "reasoning in the content": 100,
}


def stock(name, messages, **options):
    """What transformers renders, in the form of content that the template takes. Empty if it raises."""
    strings = [m | {"content": m["content"][0]["text"]} if isinstance(m["content"], list) else m for m in messages]
    options |= {"chat_template": templates.template(name), "tokenize": False}
    bare = [{key: value for key, value in m.items() if value is not None} for m in strings]
    for chat in (bare, [{"content": ""} | m for m in bare]):
        with suppress(Exception):
            return TOKENIZER.apply_chat_template(chat if name in templates.TEXT_NAMES else in_parts(chat), **options)
    return ""


def words(value):
    return re.findall(r"(?:ASK|SAY|MUSE|BOX)\d|RULE|FOUND", repr(value))


def responses(rows):
    """The text before each span of labels, and that of the span."""
    for row in rows:
        place = 0
        for is_trained, own in groupby(row["labels"], lambda label: label != -100):
            tokens = list(own)
            if is_trained:
                assert tokens == row["input_ids"][place : place + len(tokens)]
                yield TOKENIZER.decode(row["input_ids"][:place]), TOKENIZER.decode(tokens)
            place += len(tokens)


def is_spoilt(name, row):
    messages, tools = row["messages"], row.get("tools")
    whole = stock(name, messages, tools=tools)
    prompt = stock(name, messages[:-1], tools=tools, add_generation_prompt=True)
    by_turn = "".join(stock(name, messages[: turn + 1], tools=tools) for turn in range(len(messages)))
    lost = [word for word in words(messages) if word not in by_turn + prompt]
    return not whole or lost or (tools and "Where a box is" not in whole)


@pytest.mark.parametrize("shape", CHATS)
def test_each_response_is_trained_after_its_generation_prompt_or_the_error_says_what_is_lost(shape):
    row, taken = CHATS[shape], 0
    messages, tools = row["messages"], row.get("tools")
    for name in templates.NAMES:
        try:
            found = list(responses(tokenize_row(row, TOKENIZER, template=templates.template(name))))
        except UsageError as error:
            assert re.match("the chat template (leaves out|refuses)", str(error)) and is_spoilt(name, row), (
                name,
                error,
            )
            continue
        taken += 1
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        assert [sorted(words(text)) for _, text in found] == [sorted(words(messages[turn])) for turn in turns], name
        for turn, (context, text) in zip(turns, found, strict=True):
            options = [{"add_generation_prompt": True, "tools": tools} | on for on in ({}, {"enable_thinking": True})]
            prompt, *others = (stock(name, messages[:turn], **each) for each in options)
            if prompt:  # a greeting has none
                assert context in (prompt, *others * ("MUSE" in text)), name
            if prompt and (answered := stock(name, messages[: turn + 1], tools=tools)).startswith(prompt):
                assert context + text == answered, name
    assert taken >= LEAST_TAKEN[shape]


@pytest.mark.parametrize(
    ("name", "message", "response"),
    [
        ("deepseek_r1_distill", assistant("SAY"), "\n</think>\n\nSAY<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("olmo3_think", assistant("SAY", reasoning_content="MUSE"), "MUSE</think>SAY<eos>"),
        ("glm4_7", assistant("SAY"), "</think>SAY"),
        ("gemma4_v10", assistant("SAY"), "SAY<turn|>\n"),
    ],
)
def test_a_response_closes_the_reasoning_that_its_prompt_opens_and_repeats_none_that_is_closed(name, message, response):
    rows = tokenize_row({"messages": [user("ASK"), message]}, TOKENIZER, template=templates.template(name))
    assert [text for _, text in responses(rows)] == [response]


@pytest.mark.parametrize("found", [{"shelf": "FOUND"}, [{"shelf": "FOUND"}]])
def test_a_result_that_is_an_object_reaches_every_template_that_takes_it_as_text(found):
    def context(name, content):
        with suppress(UsageError):
            chat = [user("ASK1"), call(box="BOX1"), result(content)]
            return TOKENIZER.decode(prompt_tokens(TOKENIZER, chat, {"chat_template": templates.template(name)}))
        return ""

    names = [name for name in templates.NAMES[::2] if context(name, "FOUND")]
    assert len(names) > 30 and [name for name in names if "FOUND" not in context(name, found)] == []


def test_reasoning_in_a_part_or_without_an_answer_is_trained_or_named():
    parts = assistant([{"type": "thinking", "thinking": "MUSE1"}, {"type": "text", "text": "SAY1"}])
    for message in (parts, assistant(None, reasoning_content="MUSE1")):
        ((_, text),) = responses(tokenize_row({"messages": [user("?"), message]}, templates.tokenizer("qwen3")))
        assert words(text) == words(message)
        with pytest.raises(UsageError, match="leaves out the reasoning of message 1"):
            tokenize_row({"messages": [user("?"), message]}, templates.tokenizer("llama3"))


def test_a_system_prompt_that_the_template_moves_to_the_last_request_is_trained_as_it_is_asked():
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] {% if loop.last %}{{ messages[0].content }} "
        "{% endif %}{{ m.content }}[/INST]{% else %} {{ m.content }}<eos>{% endif %}{% endfor %}"
    )
    rows = tokenize_row(CHATS["a system prompt"], TOKENIZER, template=moving)
    assert list(responses(rows)) == [
        ("[INST] RULE ASK1[/INST]", " SAY1<eos>"),
        ("[INST] ASK1[/INST] SAY1<eos>[INST] RULE ASK2[/INST]", " SAY2<eos>"),
    ]


def test_the_prompts_last_token_stays_where_it_would_merge_with_the_response():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate([*alphabet, "ĊĊ"])}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    merging = type(TOKENIZER)(tokenizer_object=backend, chat_template=templates.template("qwen3_thinking_2507"))
    prompt = prompt_tokens(merging, [user("ASK")], reasoning=True)
    (row,) = tokenize_row({"messages": [user("ASK"), assistant("SAY")]}, merging)
    assert (row["input_ids"][: len(prompt)], row["labels"].count(-100)) == (prompt, len(prompt))
    assert merging.decode(row["labels"][len(prompt) :]) == "\n</think>\n\nSAY<|im_end|>\n"


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("smollm2", {"messages": [user("?"), call(box="4")]}, r"leaves out the tool call of message 1 \(assistant\)"),
        ("smollm2", {"messages": [user("?"), call("", box="4")]}, "leaves out the tool call of message 1"),
        ("smollm2", {"messages": [user("?"), assistant("!")], "tools": TOOLS}, "leaves out its `tools`"),
        ("smollm2", CHATS["reasoning in several turns"], "leaves out the reasoning of message 1"),
        ("llama3_1", CHATS["words beside a call"], "leaves out the text beside the call of message 1"),
        ("qwen2_5", {"messages": [{"role": "narrator", "content": "Dusk."}, user("?"), assistant("!")]}, "narrator"),
        ("qwen3", CHATS["one exchange"] | {"chat_template_kwargs": {"enable_thinkng": False}}, "`enable_thinkng`"),
        ("gemma", {"messages": [system("RULE"), user("?"), assistant("!")]}, "refuses .* roles system, user"),
    ],
)
def test_the_error_names_the_part_that_is_lost(name, row, cause):
    with pytest.raises(UsageError, match=cause):
        tokenize_row(row, templates.tokenizer(name))


@pytest.mark.parametrize(
    ("name", "arguments"), [("deepseekv3_v2", {"box": "BOX1"}), ("qwen3_coder", '{"box": "BOX1"}')]
)
def test_arguments_are_spelt_as_the_template_needs(name, arguments):
    calling = call()
    calling["tool_calls"][0]["function"]["arguments"] = arguments
    rows = tokenize_row(
        {"messages": [user("?"), calling, result("FOUND"), assistant("SAY1")]}, templates.tokenizer(name)
    )
    assert [words(text) for _, text in responses(rows)] == [["BOX1"], ["SAY1"]]
