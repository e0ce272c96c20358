"""The default search, which samples the agent and does not train it, and what turns training on."""

import json

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from hfplugins import Plugin, StablePromptConfig, UsageError
from hfplugins.evaluation.report.runs import read_run
from tests import tiny
from tests.ppo.kit import weights

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def trainer(*args, **settings):
    return kit.trainer(*args, **kit.UNTRAINED | settings)


def trains(built):
    """Whether a step had an update, which the anchor may have undone."""
    start = weights(built.model)
    built.train()
    return bool(kit.logged(built, "ppo/loss/total")) or not torch.equal(weights(built.model), start)


class Idle(Plugin):
    pass


def test_the_kit_has_the_configs_defaults():
    assert StablePromptConfig(**kit.UNTRAINED) == StablePromptConfig()


def test_by_default_every_call_goes_to_the_race_and_the_ranking(tmp_path, caplog):
    built = trainer(target=(target := kit.Counting()), max_steps=6, output_dir=tmp_path)
    assert not trains(built) and built.improved
    assert "does not train it" in caplog.text
    saved = json.loads((tmp_path / "prompts.json").read_text())
    assert (saved["steps"], saved["agent_step"], saved["collapsed"]) == (6, None, False)
    assert sorted(each["source"] for each in saved["prompts"]) == ["no_prompt", *["search"] * 5]
    assert sum(" 24\n" in text for text in target.texts) == 5 + 1  # no check has met the validation rows


def test_it_finds_what_the_frozen_agent_of_a_training_search_does():
    (sampled := trainer(max_steps=3)).train()
    (trained := kit.trainer(max_steps=12, patience=None)).train()
    assert list(sampled._findings.queue) == list(trained._findings.frozen_queue)


def test_callbacks_hear_each_step_and_can_end_the_search():
    class Stop(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            heard.append((state.global_step, logs["search/target_calls"]))
            control.should_training_stop = state.global_step == 3

    heard, built = [], trainer(max_steps=9, callbacks=[Stop()])
    assert not trains(built)
    assert [step for step, _ in heard] == [1, 2, 3] and heard[-1][1] == built._findings.budget.spent


def test_it_resumes_exactly_and_may_get_more_steps(tmp_path):
    (unbroken := trainer(max_steps=8)).train()
    settings = {"output_dir": tmp_path, "save_steps": 2, "save_total_limit": 1}
    trainer(max_steps=5, **settings).train()
    (resumed := trainer(max_steps=8, **settings)).train(True)
    assert (resumed.prompts, resumed.state.log_history) == (unbroken.prompts, unbroken.state.log_history)
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]


def test_the_report_does_not_judge_the_rewards_of_an_untrained_agent(tmp_path):
    (built := trainer(output_dir=tmp_path, save_steps=2)).train()
    built.save_model()
    run = read_run(str(tmp_path))
    assert run.results[0].sentence.startswith("The search beat") and "of step" not in run.results[0].sentence
    assert run.details == ["The search did not train its agent."]
    (unfinished,) = read_run(str(tmp_path / "checkpoint-2")).results
    assert unfinished.sentence == "After 2 steps, the search has not ranked its prompts."
    assert "sampled but not trained" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"learning_rate": 1e-2}, "learning_rate"),
        ({"check_every": None}, "check_every"),
        ({"frozen_baseline": False}, "frozen_baseline"),
        ({"ppo_kwargs": {"temperature": 1, "cliprange": 0.1}}, "cliprange"),
        (kit.PER_INPUT, "per_input"),
        ({"callbacks": [Idle]}, "Idle"),
        ({"peft_config": LoraConfig(task_type="CAUSAL_LM", r=2)}, "peft_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_of_training_turns_it_on_unless_that_is_forbidden(settings, name, caplog):
    def build(**more):
        model = tiny.model() if name == "peft_config" else None
        return trainer(model, kit.fickle, max_steps=1, max_prompt_tokens=24, **settings | more)

    assert trains(build())
    assert f"trains the agent, as `{name}` asks" in caplog.text
    with pytest.raises(UsageError, match=f"`{name}` is for training the agent"):
        build(train_agent=False)


@pytest.mark.filterwarnings("error:.*biases the update")
def test_an_option_of_sampling_does_not():
    assert not trains(trainer(ppo_kwargs={"temperature": 1.5, "generation_kwargs": {"top_p": 0.9}}))


@pytest.mark.parametrize("settings", [{"train_agent": False}, {"max_target_calls": 125}], ids=str)
def test_a_plugin_that_is_refused_changes_nothing(settings):
    (plain := trainer(**settings)).train()
    built = trainer(**settings)
    with pytest.raises(UsageError, match=str(*settings)):
        built.add_callback(Idle())
    built.train()
    assert (built.state.log_history, built._ppo._events.plugin_names[2:]) == (plain.state.log_history, [])


def test_a_plugin_that_is_added_later_gives_the_search_that_train_agent_does():
    settings = {"target": kit.fickle, "max_prompt_tokens": 12, "max_steps": 50, "max_target_calls": 500}
    (asked := trainer(train_agent=True, **settings)).train()
    (added := trainer(**settings)).add_callback(Idle())
    added.train()
    for key in ("anchor/delta", "ppo/loss/total", "search/target_calls"):
        assert kit.logged(added, key) == kit.logged(asked, key) != []


def test_a_checkpoint_that_trained_goes_on_training_under_the_default(tmp_path):
    settings = {"target": kit.fickle, "max_prompt_tokens": 12, "output_dir": tmp_path, "save_steps": 2}
    (unbroken := trainer(train_agent=True, **settings)).train()
    (resumed := trainer(**settings)).train(tmp_path / "checkpoint-2")
    assert torch.equal(weights(resumed.model), weights(unbroken.model)) and resumed.prompts == unbroken.prompts


@pytest.mark.parametrize(("before", "message"), [(True, "search trained its"), (False, "did not train its")])
def test_a_resume_cannot_switch_training_on_or_off(tmp_path, before, message):
    settings = {"max_steps": 1, "output_dir": tmp_path, "save_steps": 1}
    trainer(train_agent=before, **settings).train()
    with pytest.raises(UsageError, match=f"{message} agent. Remove `train_agent`"):
        trainer(train_agent=not before, **settings).train(True)
