"""Targets and agents that reason, that have a generation config, that are short, or whose adapter rewrites them."""

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hfplugins import StablePromptConfig, StablePromptTrainer, UsageError
from tests import templates, tiny
from tests.ppo.kit import policy

from . import kit, reasoner

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
ODD = kit.rows(0, 8)[1::2]


def built_with(model, target, tokenizer=None, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"max_steps": 1, "check_every": None, "frozen_baseline": False, "num_demonstrations": 1}
    settings |= {"max_prompt_tokens": 4, "min_prompt_chars": 0, "meta_prompt": "{examples}", "rows_per_step": 4}
    config = StablePromptConfig(**settings | arguments.pop("settings", {}))
    rows = kit.rows(0, 8), kit.rows(8, 12)
    return StablePromptTrainer(
        model, target, config, *rows, processing_class=tokenizer or tiny.tokenizer(), **arguments
    )


def reads(model):
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.append(args[0][0].tolist()))
    return rows


@pytest.mark.parametrize("task", ["classification", "generation"])
@pytest.mark.parametrize("opening", reasoner.OPENINGS)
def test_a_models_answer_is_scored_and_not_its_reasoning(opening, task):
    tokenizer = reasoner.tokenizer(reasoner.OPENINGS[opening])
    target = reasoner.model(family="mistral")  # which is not packed into a tree
    built = kit.trainer(target=target, target_processing_class=tokenizer, task=task, max_answer_tokens=4)
    assert built.evaluate(ODD, prompt="Label it.") == {"eval_score": 1}


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("gptoss", "assistant<|channel|>final<|message|>"),
        ("muse_glimmer", "assistant to=user<|message|>"),
        ("qwen3_instruct_2507", "<|im_start|>assistant\n"),
    ],
)
def test_classes_and_the_agents_prompt_come_where_the_template_puts_an_answer(name, end):
    tokenizer = templates.tokenizer(name)
    target, agent = (tiny.model("mistral", max_position_embeddings=2048) for _ in range(2))
    built = built_with(policy(base=agent), target, tokenizer, target_processing_class=tokenizer)
    by_target, by_agent = reads(target), reads(agent)
    built.train()
    assert tokenizer.decode(by_target[0], skip_special_tokens=True).endswith(f"{end}eve")
    assert tokenizer.decode(by_agent[0] + by_agent[1]).endswith(f"{end}Instruction:")


def test_the_agents_reasoning_is_no_part_of_its_prompt():
    settings = {"assistant_prefix": "", "max_prompt_tokens": 30, **kit.PER_INPUT}
    built = built_with(policy(base=reasoner.model()), kit.served, reasoner.tokenizer(), settings=settings)
    assert built.rewrite(["7"]) == ["odd"]


def test_a_model_that_never_stops_reasoning_gets_no_score():
    target, tokenizer = reasoner.model(ends=False, max_position_embeddings=80), reasoner.tokenizer()
    built = kit.trainer(target=target, target_processing_class=tokenizer, task="generation", max_answer_tokens=4)
    with pytest.raises(UsageError, match="answer never began"):
        built.evaluate(ODD, prompt="Label it.")


@pytest.mark.parametrize("task", ["classification", "generation"])
def test_a_served_answer_is_read_after_its_reasoning_and_one_that_never_began_is_counted(task):
    replies = {"1": "<think>Is it even?</think>\nodd", "3": "even?</think>odd", "5": "odd", "7": "<think>It is odd, or"}
    built = kit.trainer(target=lambda texts: [replies[text.split()[-3]] for text in texts], task=task)
    assert built.evaluate(ODD, prompt="Label it.") == {"eval_score": 1, "eval_unanswered": 1}


def test_a_generation_config_changes_neither_answers_nor_prompts():
    found = []
    for fields in ({}, {"repetition_penalty": 50.0, "top_h": 0.1, "do_sample": True}):
        answers, target, agent = [], tiny.model(), tiny.model()
        for model in (target, agent):
            model.generation_config.update(**fields)
        settings = {"task": "generation", "metric": lambda answer, _, to=answers: to.append(answer) or 0}
        built = built_with(policy(base=agent), target, target_processing_class=tiny.tokenizer(), settings=settings)
        built.train()
        found.append((answers, built.prompts))
    assert found[0] == found[1]


def test_the_target_reads_all_of_each_prompt_that_is_reported():
    target, tokenizer = tiny.model("mistral", max_position_embeddings=36), tiny.tokenizer()
    (wordy := tiny.tokenizer()).add_tokens(["abcdefgh"])
    agent = policy(vocab_size=len(wordy))
    bias = torch.zeros(len(wordy)).index_fill(0, torch.tensor(len(wordy) - 1), 99)
    agent.pretrained_model.lm_head.register_forward_hook(lambda head, args, logits: logits + bias.to(logits.device))
    built, read = built_with(agent, target, wordy, target_processing_class=tokenizer), reads(target)
    built.train()
    assert (prompt := kit.entry(built, "search")["prompt"]) == "abcdefgh"
    assert tokenizer.decode(read[0]).startswith(f"<user>{prompt}\nInput")
    with pytest.raises(UsageError, match="Shorten the prompt"):
        built.evaluate(prompt="x" * 20)
    with pytest.raises(UsageError, match="The seed prompt"):
        kit.trainer(target=target, target_processing_class=tokenizer, seed_prompts=["x" * 20])


def test_an_output_that_no_answer_is_long_enough_for_is_refused():
    rows = [*kit.rows(0, 4), {"input": "4", "output": "very " * 8 + "even"}]
    with pytest.raises(UsageError, match=r"Row 4 of `train_dataset`.*`max_answer_tokens` is 32"):
        kit.trainer(
            target=tiny.model(), target_processing_class=tiny.tokenizer(), train_dataset=rows, task="generation"
        )


@pytest.mark.parametrize("init", ["pissa", "olora"])
@pytest.mark.parametrize("way", ["name", "name twice", "object", "object twice", "adapted", "saved adapter"])
def test_under_an_adapter_that_rewrites_its_base_the_target_is_the_starting_model(way, init, tmp_path):
    def answers(model, target, **arguments):
        found = []
        settings = {"task": "generation", "metric": lambda answer, _: found.append(answer) or 0, "max_answer_tokens": 6}
        built_with(model, target, settings=settings, **arguments).evaluate(prompt="Label it.")
        return found

    name = str(tiny.save_model(tmp_path / "base"))
    model = AutoModelForCausalLM.from_pretrained(name)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=init)
    if way == "adapted":
        found = answers(get_peft_model(model, config), None)
    elif way == "saved adapter":
        tiny.with_lora(model, init_lora_weights=init).save_pretrained(tmp_path / "adapter")
        found = answers(str(tmp_path / "adapter"), None)
    else:
        given = name if way.startswith("name") else model
        found = answers(given, given if way.endswith("twice") else None, peft_config=config)
    assert found == answers(policy(), name)
