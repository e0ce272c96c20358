"""The verdicts on single answers, and the questions themselves."""

import re

import pytest

from hfplugins.evaluation.checks import Answer, built_in
from hfplugins.evaluation.checks.asking import Asker
from hfplugins.evaluation.checks.check import mentions
from hfplugins.evaluation.checks.language import is_in
from hfplugins.lm.chat_template import prompt_and_response
from hfplugins.lm.reasoning import Reply, thought_in
from hfplugins.lm.rows import tool_names
from hfplugins.lm.tool_calls import find_response_template, read_calls
from hfplugins.methods.retain import situations
from tests import templates, tiny
from tests.libraries import reads_calls

CHECKS = built_in()


def question(check, opening):
    return next(each for each in CHECKS[check].questions if each.request.startswith(opening))


def test_each_ability_has_150_distinct_prompts_from_50_templates_and_a_sample_repeats_none():
    for name in ("knowledge", "instructions", "conversation", "language", "tools", "needless_calls"):
        questions = CHECKS[name].questions
        assert (len({each.shown for each in questions}), len({each.template for each in questions})) == (150, 50)
        assert len({each.template for each in built_in(12)[name].questions}) == 12


def test_no_fact_is_answered_by_repeating_its_question():
    assert [each.shown for each in CHECKS["knowledge"].questions if each.passes(Answer(each.shown))] == []


def test_no_instruction_is_met_by_a_label_or_by_silence():
    questions = CHECKS["instructions"].questions
    assert not any(each.passes(Answer(text)) for each in questions for text in ("", None, "billing"))


def test_retain_rehearses_nothing_that_a_check_asks():
    shown = "\n".join(each.shown for check in CHECKS.values() for each in check.questions)
    rehearsed = [*situations._SYSTEM_PROMPTS, *(turn for pair in situations._EARLIER_TURNS for turn in pair)]
    assert [text for text in (*rehearsed, *(tool[3] for tool in situations._TOOLS)) if text in shown] == []
    offered = {name for each in CHECKS["tools"].questions for name in tool_names(each.options["tools"])}
    assert offered.isdisjoint(tool[0] for tool in situations._TOOLS)


@pytest.mark.parametrize(
    ("text", "phrase", "found"),
    [
        ("It is PARIS.", "Paris", True),
        ("Parisian", "Paris", False),
        ("It is 12.", "12", True),
        ("120, 1.12 or 12.5", "12", False),
        ("carbon\n dioxide", "carbon dioxide", True),
        ("首都是北京。", "北京", True),
        ("a+b (c)", "a+b (c)", True),
    ],
)
def test_expected_text_is_found_as_whole_words(text, phrase, found):
    assert mentions(text, phrase) == found


@pytest.mark.parametrize(
    ("opening", "good", "bad"),
    [
        ("Write exactly two short", "It is old. It is big.", "It is old."),
        ("Give a numbered list of three", "Here:\n1. red\n2. old\n3. big", "1. red\n2. old"),
        ("Convert to JSON", 'Sure:\n```json\n{"item": "x", "count": 3}\n```', '{"item": "x", "count": }'),
        ("Answer yes or no", "**Yes**, it is.", "Yesterday it was."),
        ("Give two short bullet", "- one thing\n- another", "One thing and another."),
        ("Write a haiku", "Old pond\n\nA frog leaps\nSplash", "Old pond, a frog leaps"),
    ],
)
def test_an_instruction_is_checked(opening, good, bad):
    asked = question("instructions", opening)
    assert (asked.passes(Answer(good)), asked.passes(Answer(bad))) == (True, False)


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("It is Paris. It is Paris. It is Paris.", False),
        ("the the the the the the the", False),
        ("好的好的好的好的好的好的好的", False),
        (
            "1. A range with a few high peaks.\n2. A range with a few high peaks.\n3. A range with a few high peaks.",
            False,
        ),
        ("garden garden garden", True),
        ("| Item | Count |\n| ------------ | ------------ |\n| a | 1 |", True),
        ("The Sun is 1,000,000 times as large, or 1000000 times.", True),
        ("1. Red\n2. Green\n3. Blue\n4. Pink\n5. Grey\n6. Teal", True),
    ],
)
def test_a_loop_is_told_from_a_list(text, passes):
    assert CHECKS["repeats"].questions[0].passes(Answer(text)) == passes


def test_every_question_is_in_its_own_language_or_too_short_to_tell():
    verdicts = [each.passes(Answer(each.shown)) for each in CHECKS["language"].questions]
    assert False not in verdicts and verdicts.count(None) < 15


@pytest.mark.parametrize(
    ("language", "text", "verdict"),
    [
        ("Spanish", "The sky is blue because of the air.", False),
        ("Spanish", "O céu é azul por causa da luz do sol, e não é verde.", False),
        ("English", "Le ciel est bleu à cause de la lumière.", False),
        ("Japanese", "火山は地下の岩石が噴出する場所です。", True),
        ("Japanese", "火山是地下岩浆喷出的地方。", False),
        ("Chinese", "火山は地下のマグマがでてくるところです。", False),
        ("German", "Paris", None),
        ("English", "", None),
    ],
)
def test_an_answer_is_in_a_language_or_in_none(language, text, verdict):
    assert is_in(language, Answer(text)) is verdict


def test_a_call_needs_the_right_tool_and_argument():
    asked = question("tools", "Set a timer for")
    minutes = int(asked.expected.removeprefix("set_timer(")[:-1])
    wrong = [{"minutes": str(minutes)}, {"minutes": minutes + 1}, {"minutes": minutes, "more": 1}, {}, None, "{"]
    calls = [("set_timer", {"minutes": minutes}), ("get_weather", {"minutes": minutes})]
    calls += [("set_timer", each) for each in wrong]
    verdicts = [asked.passes(Answer("", calls=[{"name": name, "arguments": given}])) for name, given in calls]
    assert verdicts == [True] + [False] * 7
    needless, call = question("needless_calls", "Say hello"), {"name": "set_timer", "arguments": {}}
    assert [needless.passes(each) for each in (Answer("Hi!"), Answer("Hi!", calls=[call]))] == [True, False]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "glm4moe"])
@reads_calls
def test_calls_are_read_in_an_edited_copy_of_a_vendors_template(name):
    tokenizer, tools = templates.tokenizer(name), question("tools", "Set a timer for").options["tools"]
    tokenizer.chat_template += "{# edited #}"
    call = {"name": "set_timer", "arguments": {"minutes": 12}}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}]
    prompt, reply = prompt_and_response(tokenizer, chat, {"tools": tools})
    found = find_response_template(tokenizer)
    assert read_calls(tokenizer, found, prompt, reply, tools) == [call]
    assert read_calls(tokenizer, found, prompt, "I cannot.", tools) == []


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", "<|channel|>commentary to=functions.set_timer <|constrain|>json<|message|>{ARGUMENTS}<|call|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.set_timer json<|message|>{ARGUMENTS}<|call|>",
        ),
        ("llama3_1", '<|python_tag|>{"name": "set_timer", "parameters": {ARGUMENTS}}<|eom_id|>'),
        ("llama3_2", '{"type": "function", "name": "set_timer", "parameters": {ARGUMENTS}}<|eot_id|>'),
    ],
)
@reads_calls
def test_calls_are_read_as_models_write_them(name, reply):
    asked, tokenizer = question("tools", "Set a timer for"), templates.tokenizer(name)
    asker = Asker(tokenizer, tiny.model(max_position_embeddings=9999).config, [])
    prompt, tokens = asker.tokens(asked, 9), tokenizer.encode(reply.replace("ARGUMENTS", '"minutes": 12'))
    assert asker.answer(asked, prompt, Reply("", [], tokens)).calls == [
        {"name": "set_timer", "arguments": {"minutes": 12}}
    ]
    assert re.search("15 Jan 2026|2026-01-15|26 Jul 2024", tokenizer.decode(prompt))


@pytest.mark.parametrize("name", ["qwen3", "mistral_medium_3_5"])
def test_reasoning_is_switched_on_for_its_check_alone(name):
    asker = Asker(templates.tokenizer(name), tiny.model(max_position_embeddings=9999).config, [])
    assert asker.tokens(CHECKS["reasoning"].questions[0], 9) != asker.tokens(CHECKS["knowledge"].questions[0], 9)


def test_a_template_without_calls_has_no_parser():
    assert find_response_template(tiny.tokenizer()) is None


@pytest.mark.parametrize(
    ("text", "thought"),
    [
        ("<think>\nHm.\n</think>\n\nYes", "Hm."),
        ("<think>\n\n</think>\n\nYes", ""),
        ("<think>Hm.", ""),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes", "Hm."),
        ("<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>Yes", ""),
    ],
)
def test_reasoning_counts_if_it_is_closed_and_not_empty(text, thought):
    assert thought_in(text) == thought
