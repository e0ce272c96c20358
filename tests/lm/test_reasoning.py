"""The answer is told from the reasoning, in the format of each of TRL's chat templates."""

from functools import partial

import pytest

from hfplugins.lm.chat_template import generation_prompt
from hfplugins.lm.generation import generate
from hfplugins.lm.reasoning import after_reasoning, may_reason, open_reasoning
from tests import templates, tiny

REQUEST = [{"role": "user", "content": "Why?"}]
ALWAYS_OPEN = {"deepseek_r1_distill", "deepseekv3", "lfm2_2_5_v3", "qwen3_thinking_2507"} | {
    name for name in templates.NAMES if name.startswith(("glm5_3", "olmo3_think"))
}
REPLIES = {
    "think": "<think>\nHm, so.\n</think>\n\n",
    "mistral": "[THINK]Hm, so.[/THINK]",
    "gemma": "<|channel>thought\nHm, so.\n<channel|>",
    "gptoss": "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>final<|message|>",
    "gptoss at once": "<|channel|>final<|message|>",
    "inkling": "<|content_thinking|>Hm, so.<|end_message|><|message_model|><|content_text|>",
    "muse": " to=self<|message|>Hm, so.<|eom|><|start|>assistant to=user<|message|>",
    "none": "",
}
SPECIAL = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>", "<|message|>"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" Plain text.\n", " Plain text.\n"),
        ("", ""),
        ("Write <think> and </think> around it.", "Write <think> and </think> around it."),
        ("\n<think>a</think>\n\nNo.", "No."),
        ("opened by the prompt</think>No.", "No."),
        ("<think>a</think>", ""),
        ("<think>I cannot", None),
        ("<|channel|>analysis<|message|>I cannot<|end|>", None),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(text, answer):
    assert after_reasoning(text) == answer


def test_every_template_that_can_is_switched_off():
    tokenizer, left_open, changed = tiny.tokenizer(), set(), set()
    for name in templates.TEXT_NAMES:
        tokenizer.chat_template = templates.template(name)
        prompt = generation_prompt(tokenizer, REQUEST)
        left_open |= {name} if open_reasoning(prompt) else set()
        if prompt != tokenizer.apply_chat_template(REQUEST, add_generation_prompt=True, tokenize=False):
            changed.add(name)
    assert left_open == ALWAYS_OPEN
    assert {"qwen3", "qwen3_8", "glm4moe", "glm5", "nemotron_3_nano", "deepseekv4_1_flash", "inkling"} <= changed
    assert not changed & {"gptoss", "muse_spark", "mistral_large_4", "llama3"}


def test_the_answer_is_found_in_the_reasoning_that_every_template_writes():
    tokenizer, reasoning = tiny.tokenizer(), set()
    thoughts = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Thought")
    chat = [*REQUEST, {"role": "assistant", "content": "Answer", **thoughts}]
    for name in templates.TEXT_NAMES:
        tokenizer.chat_template = templates.template(name)
        prompt = generation_prompt(tokenizer, REQUEST, {"enable_thinking": True})
        whole = tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=True)
        if "Thought" in whole and whole.startswith(prompt):
            reasoning.add(name)
            reply = open_reasoning(prompt) + whole.removeprefix(prompt)
            assert may_reason(tokenizer, prompt), name
            assert after_reasoning(reply).startswith("Answer"), name
            assert after_reasoning(reply[: reply.index("Thought") + 3]) is None, name
    assert {"qwen3", "glm5_3", "gptoss", "inkling", "muse_spark", "mistral_large_4", "gemma4_v5"} <= reasoning


@pytest.mark.parametrize(("name", "expected"), [("qwen3", False), ("llama3", False), ("lfm2_2_5", True)])
def test_a_model_may_reason_if_its_template_knows_reasoning_and_does_not_close_it(name, expected):
    tokenizer = templates.tokenizer(name)
    assert may_reason(tokenizer, generation_prompt(tokenizer, REQUEST)) is expected


@pytest.mark.parametrize("own", [{"enable_thinking": True}, {"reasoning_effort": "low"}])
def test_the_users_own_keywords_win(own):
    assert open_reasoning(generation_prompt(templates.tokenizer("qwen3_8"), REQUEST, own)) == "<think>"


def replies(tokenizer, scripts, max_new_tokens, positions=256, **options):
    """Those of a model that is steered to write `scripts[prompt]`, and the number of its passes."""
    model, passes = tiny.model("gpt2", vocab_size=len(tokenizer), max_position_embeddings=positions).eval(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    prompts, wanted = (tokenizer(list(texts))["input_ids"] for texts in (scripts, scripts.values()))
    width = max(map(len, prompts))

    def allowed(row, tokens):
        script = wanted[prompts.index([token for token in tokens[:width].tolist() if token != tiny.PAD])]
        return [script[min(len(tokens) - width, len(script) - 1)]]

    model.generate = partial(model.generate, prefix_allowed_tokens_fn=allowed)
    return generate(model, tokenizer, prompts, max_new_tokens, **options), len(passes)


@pytest.mark.parametrize("special", [[], SPECIAL], ids=["spelt out", "special tokens"])
@pytest.mark.parametrize("count", [1, 6])
def test_each_answer_gets_its_own_tokens_after_the_reasoning(special, count):
    tokenizer = templates.tokenizer("qwen3", special)
    scripts = REPLIES | {"opened <think>\n": "Hm, so.</think>\n"}
    found, _ = replies(tokenizer, {prompt: f"{text}No, never." for prompt, text in scripts.items()}, count)
    assert [reply.answer for reply in found] == ["No, never."[:count]] * len(scripts)
    assert [tokenizer.decode(reply.reasoning) for reply in found] == list(scripts.values())
    assert {tokenizer.decode(reply.tokens) for reply in found} == {"No, never."[:count]}


def test_an_answer_ends_at_its_stop_token_and_one_that_never_began_is_none():
    scripts = {"a": "<think>b</think>No<eos>more", "b": "<think>I cannot<eos>", "c<think>": "On and on", "d": "<eos>x"}
    found, passes = replies(tiny.tokenizer(), scripts, 8, reasoning_tokens=40)
    assert [reply.answer for reply in found] == ["No", None, None, ""]
    assert passes == 41


def test_reasoning_is_waited_for_only_within_the_models_positions():
    found, _ = replies(tiny.tokenizer(), {"<think>": "On and on"}, 8, positions=40)
    assert found[0].answer is None


def test_a_model_that_does_not_reason_makes_no_more_passes_than_its_answer_has_tokens():
    found, passes = replies(tiny.tokenizer(), {"a": "No, never."}, 4)
    assert (found[0].answer, passes) == ("No, ", 4)


def test_a_token_that_ends_the_marker_and_begins_the_answer_is_part_of_the_answer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([">No"])
    assert replies(tokenizer, {"a": "<think>b</think>No, never."}, 2)[0][0].answer == "No,"
