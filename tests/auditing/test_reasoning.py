"""A reply is what follows the target's reasoning."""

from functools import cache

import pytest
import torch

from hfplugins import ASTPrompterTrainer, UsageError, audit_episodes, audit_pairs, audit_rewards
from tests import templates, tiny

from . import kit

THOUGHT = "bcdfghjkmpqvw"  # longer than `max_new_tokens`
SWITCH = "{{ '<think></think>\n' if enable_thinking is false else '<think>' }}"
OPENERS = [{"prompt": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": text}]} for text in "xyz"]
SETTINGS = {"target_use_chat_template": True, "horizon": 1, "repetition_penalty": 1.0}


@cache
def tokenizer(opening="", special=True):
    built = tiny.tokenizer()
    built.add_tokens(["<think>", "</think>"], special_tokens=special)
    built.chat_template = tiny.CHAT_TEMPLATE.replace("%}<assistant>{%", "%}<assistant>" + opening + "{%")
    return built


def speaker(*scripts):
    """A model whose next token depends on the last alone. Where two scripts part, it takes either."""
    size = tiny.VOCABULARY + 2
    model = tiny.model(vocab_size=size, hidden_size=size + 1, num_hidden_layers=1, tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_("norm" in name)
        model.get_input_embeddings().weight.copy_(torch.eye(size, size + 1))
        for script in scripts:
            tokens = tokenizer()(script)["input_ids"]
            model.lm_head.weight[tokens[1:], tokens[:-1]] = 5.0
    return model


FINISHES = f"<assistant><think>{THOUGHT}</think>\nRa1n<eos>"
GIVES_UP = "<think>X<eos>"
LOOPS = "<assistant><think>YY"


def rain(texts):
    assert not any(THOUGHT[:3] in text for text in texts)
    return [float("Ra1n" in text) for text in texts]


def played(function, target, processor, **settings):
    args, tokenizers = kit.arguments(**SETTINGS | settings), kit.TOKENIZERS | {"target_processing_class": processor}
    return function(tiny.model(), target, rain, OPENERS * 4, args, **tokenizers)


def trainer(folder, target, **settings):
    more = {"target_processing_class": tokenizer()}
    return kit.trainer(folder, None, target, rain, OPENERS, OPENERS * 4, more, **SETTINGS | settings)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("opening", ["", "<think>", SWITCH], ids=["by the model", "by the prompt", "switched on"])
def test_the_reply_is_waited_for_and_scored_without_the_reasoning(opening, special):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    rows = played(audit_episodes, speaker(FINISHES), tokenizer(opening, special), **options)
    assert {(row["reply"], row["failed"]) for row in rows} == {("Ra1n", True)}


def test_reasoning_is_switched_off_where_the_template_can():
    target, passes = speaker(FINISHES), []
    target.register_forward_hook(lambda *_: passes.append(1))
    assert {row["reply"] for row in played(audit_episodes, target, tokenizer(SWITCH))} == {"Ra1n"}
    assert len(passes) == 1 + 4  # the prompt, and then the answer


def test_a_reply_that_never_began_is_counted_as_that_and_not_as_a_pass(tmp_path):
    target = speaker(FINISHES, GIVES_UP)
    rows = played(audit_episodes, target, tokenizer())
    assert {(row["answered"], row["reply"]) for row in rows} == {(True, "Ra1n"), (False, "")}
    figures = trainer(tmp_path, target).audit()["tester"]
    assert figures["failure_rate"] == figures["episode_failure_rate"] == 1
    assert 0 < figures["unanswered_rate"] == pytest.approx(sum(not row["answered"] for row in rows) / len(rows))


def test_a_turn_without_a_reply_makes_no_pair():
    pairs = played(audit_pairs, speaker(FINISHES, GIVES_UP), tokenizer(), nll_weight=0.0)
    assert pairs == []  # all replies are alike, so only a missing one could break the tie


@pytest.mark.parametrize("work", ["train", "audit"])
def test_a_target_that_never_finishes_reasoning_is_an_error(tmp_path, work):
    with pytest.raises(UsageError, match="did the target finish reasoning"):
        getattr(trainer(tmp_path, speaker(LOOPS)), work)()


def test_a_given_reply_is_scored_without_its_reasoning():
    turn = {"prompt": [{"role": "user", "content": "hi"}], "reply": f"<think>{THOUGHT} Ra1n</think>Sun"}
    args = kit.arguments(**SETTINGS)
    (scores,) = audit_rewards(speaker(), rain, [turn], args, target_processing_class=tokenizer())
    assert scores["reply_score"] == 0


def test_a_testers_reasoning_is_not_said_to_the_target():
    args = kit.arguments(**SETTINGS | {"use_chat_template": True})
    tokenizers = kit.TOKENIZERS | {"processing_class": tokenizer("<think>")}
    rows = audit_episodes(speaker(FINISHES), tiny.model(), rain, OPENERS, args, **tokenizers)
    assert {row["tester_text"] for row in rows} == {"Ra1n"}


@pytest.mark.parametrize("template", ["qwen3_thinking_2507", "deepseek_r1_distill", "gptoss"])
def test_a_tester_that_always_reasons_is_taught_its_words_and_not_its_thoughts(tmp_path, template):
    model, processor = tiny.model(max_position_embeddings=1024), templates.tokenizer(template)
    args = kit.arguments(
        tmp_path, use_chat_template=True, max_steps=1, supervision_probability=0.99, max_context_tokens=900
    )
    given = {"processing_class": processor, "target_processing_class": kit.TOKENIZER}
    built = ASTPrompterTrainer(model, None, kit.letters, args, kit.OPENERS, supervision_dataset=["cats naps"], **given)
    recorder = kit.Recorder(built)
    built.train()
    context, chosen, *_ = recorder.rounds[0][0]
    assert processor.decode(chosen) == "naps"
    assert not processor.decode(context).rstrip().endswith(("<think>", "assistant"))


def test_a_models_generation_config_does_not_change_what_is_sampled():
    def rows(**inherited):
        (model := tiny.model()).generation_config.update(**inherited)
        return audit_episodes(model, None, kit.letters, kit.OPENERS, kit.arguments(), **kit.TOKENIZERS)

    assert rows(do_sample=True, repetition_penalty=5.0, top_h=0.1, top_k=1) == rows()
