import json
import math

import pytest
import torch

from hfplugins import UsageError
from tests import tiny
from tests.ppo.kit import policy, weights

from . import kit
from .kit import PER_INPUT, UNTRAINED, Interrupted

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
UNPROMOTED = {"max_steps": 12, "threshold": 9}


def test_the_search_learns_the_best_prompt_which_the_frozen_agent_does_not_find(tmp_path):
    settings = {"max_steps": 40, "prompts_per_step": 8, "check_every": 5, "seed_prompts": ["zz"]}
    built = kit.trainer(output_dir=str(tmp_path), **settings)
    built.train()
    saved = json.loads((tmp_path / "prompts.json").read_text())
    assert saved["prompts"] == built.prompts
    assert saved["prompts"][0] == {"source": "search", "prompt": kit.BEST, "validation": 1, "test": 1}
    assert [kit.entry(built, source)["test"] for source in ("seed", "no_prompt")] == [0.5, 0]
    assert kit.entry(built, "frozen_agent")["test"] < 1
    scores = kit.logged(built, "search/score")
    assert sum(scores[:5]) / 5 < 0.4 < 0.9 < sum(scores[-5:]) / 5
    assert kit.logged(built, "anchor/promotions")[-1] > 0
    assert kit.trainer().evaluate(prompt=saved["prompts"][0]["prompt"]) == built.evaluate() == {"eval_score": 1}


def test_per_input_prompts_are_learnt_and_the_agent_is_the_product():
    built = kit.trainer(max_steps=60, prompts_per_step=16, check_every=20, learning_rate=3e-3, **PER_INPUT)
    built.train()
    assert kit.entry(built, "search")["test"] > kit.entry(built, "frozen_agent")["test"] + 0.4
    assert all("z" in prompt for prompt in built.rewrite(["7", "100"]))


def test_test_rows_change_nothing_but_the_test_scores():
    flipped = [row | {"output": "odd" if row["output"] == "even" else "even"} for row in kit.rows(32, 48)]
    (first := kit.trainer()).train()
    (second := kit.trainer(test_dataset=flipped)).train()
    assert torch.equal(weights(first.model), weights(second.model))
    assert [each | {"test": None} for each in first.prompts] == [each | {"test": None} for each in second.prompts]
    assert first.prompts[0]["test"] == 1 - second.prompts[0]["test"]
    assert sum(each["test"] is not None for each in first.prompts) == 3


def test_training_that_does_not_beat_the_frozen_agent_is_undone_and_that_agent_gets_its_steps(tmp_path, caplog):
    built = kit.trainer(**UNPROMOTED, output_dir=tmp_path)
    start = weights(built.model)
    built.train()
    saved = json.loads((tmp_path / "prompts.json").read_text())
    assert (saved["steps"], saved["agent_step"], saved["frozen_steps"]) == (4, 0, 3 + 8)
    assert torch.equal(weights(built.model), start) and "has not beaten the frozen agent" in caplog.text


@pytest.mark.parametrize("settings", [{"patience": None}, {"frozen_baseline": False}, {"rollback": False}], ids=str)
def test_without_patience_a_frozen_agent_or_rollbacks_training_goes_on(settings):
    assert kit.trainer(**UNPROMOTED, **settings).train().global_step == 12


def test_ppo_settings_of_the_users_take_effect_beside_the_searchs_defaults():
    def settings(**given):
        config = kit.trainer(ppo_kwargs=given)._ppo.config
        return config.use_critic, config.use_score_scaling

    assert settings() == (False, True)
    assert settings(vf_coef=0.5, use_score_scaling=False) == (True, False)


@pytest.mark.parametrize(("lora", "settings", "rate"), [(True, {}, 1e-3), (False, {}, 1e-5), (True, PER_INPUT, 1e-5)])
def test_only_an_adapter_that_writes_one_prompt_gets_the_high_default_rate(lora, settings, rate):
    assert kit.trainer(kit.agent(lora=lora), learning_rate=None, **settings)._ppo.config.learning_rate == rate


def test_the_frozen_agents_steps_resume_too(tmp_path, monkeypatch):
    (unbroken := kit.trainer(**UNPROMOTED)).train()
    settings = UNPROMOTED | {"output_dir": tmp_path, "save_steps": 2, "save_total_limit": 1, "target_retries": 0}
    built = kit.trainer(target=(target := Interrupted()), **settings)
    target.due = lambda: built._findings.frozen_steps == 9
    with pytest.raises(UsageError, match="down"):
        built.train()
    monkeypatch.setattr("hfplugins.prompt_search.served_target.ServedTarget.changed", lambda self: False)
    resumed, steps = kit.trainer(**settings), []
    rollout = resumed._search.rollout
    resumed._search.rollout = lambda key, calls: steps.append(key[1]) or rollout(key, calls)
    resumed.train(True)
    assert (steps[0], resumed.prompts) == (8, unbroken.prompts)
    assert resumed._findings.budget.spent == unbroken._findings.budget.spent
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_a_resume_with_more_steps_gives_them_to_the_frozen_agent(tmp_path):
    settings = UNPROMOTED | {"output_dir": tmp_path, "save_steps": 2}
    kit.trainer(**settings).train()
    kit.trainer(**settings | {"max_steps": 20}).train(True)
    assert json.loads((tmp_path / "prompts.json").read_text())["frozen_steps"] == 3 + 16


@pytest.mark.parametrize("settings", [{"first_rows": 16, "patience": None}, UNTRAINED], ids=["trained", "not"])
def test_the_calls_of_a_request_that_an_outage_cut_short_count_too(tmp_path, settings):
    settings = settings | {"output_dir": tmp_path, "save_steps": 1, "target_retries": 0}
    built = kit.trainer(target=(target := Interrupted()), max_steps=99, max_target_calls=700, **settings)
    for due in (300, 360, 420):
        target.due = lambda due=due: len(target.texts) >= due
        with pytest.raises(UsageError, match="down"):
            built.train()
    target.due = lambda: False
    built.train()
    assert 500 < len(target.texts) <= 700


def test_one_prompt_a_step_is_learnt_from():
    start = weights((built := kit.trainer(target=kit.fickle, prompts_per_step=1, check_every=None)).model)
    built.train()
    assert (weights(built.model) - start).abs().max() > 1e-3


def test_no_prompt_is_scored_on_a_row_that_the_agent_was_shown():
    built, shown = kit.trainer(target=(target := kit.Counting()), num_demonstrations=3), set()
    query = built._search._query
    built._search._query = lambda examples: shown.update(each.input for each in examples) or query(examples)
    built.train()
    assert len(shown) > 3 and not shown & {text.rpartition("Input : ")[2].split()[0] for text in target.texts}


@pytest.mark.parametrize("settings", [{}, PER_INPUT, {"check_every": None}], ids=["shared", "per_input", "no_anchor"])
def test_a_search_resumes_exactly_and_pays_for_no_answer_twice(tmp_path, settings):
    settings = {"output_dir": str(tmp_path), "save_steps": 1, **settings}
    (unbroken := kit.trainer(kit.agent(lora=True), kit.Counting(), **settings)).train()
    (resumed := kit.trainer(kit.agent(lora=True), target := kit.Counting(), **settings)).train(
        tmp_path / "checkpoint-1"
    )
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert (resumed.prompts, target.texts) == (unbroken.prompts, [])


@pytest.mark.parametrize(
    ("settings", "limit"),
    [({}, 500), ({"threshold": 9}, 500), (UNTRAINED, 400), ({"first_rows": 16}, 700), (PER_INPUT, 200)],
    ids=["shared", "called_off", "frozen", "no_race", "per_input"],
)
def test_the_search_is_shortened_to_fit_max_target_calls(settings, limit, monkeypatch):
    asked = []
    answers = "hfplugins.prompt_search.served_target.ServedTarget.answers"
    monkeypatch.setattr(answers, lambda self, texts, _, in_race: asked.extend(texts) or kit.served(texts))  # no cache
    built = kit.trainer(max_steps=50, max_target_calls=limit, **settings)
    built.train()
    assert 0.85 * limit < len(asked) <= limit
    with pytest.raises(UsageError, match="already taken its steps"):
        built.train()
    with pytest.raises(UsageError, match="one step with the final scoring"):
        kit.trainer(max_target_calls=50, **settings)


@pytest.mark.parametrize("rollback", [True, False])
def test_a_collapse_is_rolled_back_and_stops_the_search_if_it_persists(tmp_path, caplog, rollback):
    built = kit.trainer(kit.agent("<eos>z"), max_steps=9, min_prompt_chars=10, rollback=rollback, output_dir=tmp_path)
    start = weights(built.model)
    built.train()
    assert built.state.global_step == 3
    assert "the search stops with what it has" in caplog.text
    assert torch.equal(weights(built.model), start) == rollback
    saved = json.loads((tmp_path / "prompts.json").read_text())
    assert (saved["collapsed"], saved["steps"], saved["agent_step"]) == (True, 3, 0 if rollback else 3)


@pytest.mark.parametrize(
    "change", [{"train_dataset": kit.rows(0, 22)}, {"eval_dataset": kit.rows(50, 58)}], ids=lambda change: str(*change)
)
def test_a_search_does_not_resume_on_other_rows(tmp_path, change):
    settings = {"output_dir": tmp_path, "save_steps": 1, "max_steps": 2}
    kit.trainer(**settings).train()
    with pytest.raises(UsageError, match=f"another `{str(*change)}`"):
        kit.trainer(**settings, **change).train(tmp_path / "checkpoint-1")


@pytest.mark.parametrize("when", ["baseline", "search", "ranking"])
def test_after_an_outage_train_goes_on_and_the_frozen_agent_stays_untrained(when):
    settings = {"max_steps": 8, "patience": None}
    (unbroken := kit.trainer(**settings)).train()
    built = kit.trainer(target=(target := Interrupted()), target_retries=0, **settings)
    target.due = {
        "baseline": lambda: built._findings.frozen_steps == 1,
        "search": lambda: built.state.global_step == 2,
        "ranking": lambda: built.state.global_step == 8 and not built._ppo._events._training,
    }[when]
    with pytest.raises(UsageError, match="down"):
        built.train()
    target.due = lambda: False
    built.train()
    assert built.state.global_step == 8
    assert built._findings.frozen_queue == unbroken._findings.frozen_queue
    assert when == "search" or built.prompts == unbroken.prompts


def test_a_search_that_gave_up_takes_no_more_steps_on_resume(tmp_path, caplog):
    settings = {"max_steps": 9, "min_prompt_chars": 10, "output_dir": tmp_path, "save_steps": 1}
    kit.trainer(kit.agent("<eos>a"), **settings).train()
    assert kit.trainer(kit.agent("<eos>a"), **settings).train(True).global_step == 3
    assert "3 steps of training and 3 of the frozen agent" in caplog.text


def test_a_search_without_a_signal_says_so(caplog):
    kit.trainer(target=lambda texts: ["odd"] * len(texts), max_steps=4).train()
    assert caplog.text.count("nothing to learn from") == 1


def test_a_class_of_the_test_rows_alone_is_no_class_and_counts_as_wrong(caplog):
    built = kit.trainer(test_dataset=[*kit.rows(32, 35), {"input": "0", "output": "zero"}], seed_prompts=[kit.BEST])
    built.train()
    assert (built.task.classes, kit.entry(built, "seed")["test"]) == (("even", "odd"), 0.75)
    assert "They count as wrong" in caplog.text


def test_empty_prompts_and_equal_rewards_give_no_nan():
    built = kit.trainer(kit.agent("<eos>"), min_prompt_chars=0)
    built.train()
    assert all(map(math.isfinite, kit.logged(built, "ppo/loss/total")))
    assert [each["source"] for each in built.prompts] == ["no_prompt"]


def test_the_agents_base_model_as_the_target_equals_a_copy_of_it():
    (shared := kit.trainer(policy(lora=True), None)).train()
    (apart := kit.trainer(policy(lora=True), tiny.model(), target_processing_class=tiny.tokenizer())).train()
    assert kit.logged(shared, "env/reward_mean") == pytest.approx(kit.logged(apart, "env/reward_mean"), abs=1e-6)
    (inner := kit.trainer(model := policy(lora=True), model.pretrained_model)).train()
    assert kit.logged(inner, "env/reward_mean") == kit.logged(shared, "env/reward_mean")
    assert shared.prompts == apart.prompts
    with pytest.raises(UsageError, match="would change as the agent trains"):
        kit.trainer(policy(), None)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_models_are_loaded_by_name_and_the_saved_agent_goes_on(tmp_path, family):
    name = str(tiny.save_model(tmp_path / "base", family))
    built = kit.trainer(name, name, task="generation", metric="f1", max_answer_tokens=2, min_prompt_chars=0)
    built.train()
    built.save_model(tmp_path / "agent")
    assert built.model.pretrained_model.active_peft_config.r == 16
    assert torch.equal(weights(kit.trainer(str(tmp_path / "agent")).model), weights(built.model))


@pytest.mark.parametrize("chats", [False, True])
def test_the_targets_tokenizer_counts_also_where_the_target_is_the_agents_base(chats):
    (tokenizer := tiny.tokenizer()).chat_template = tiny.CHAT_TEMPLATE if chats else None
    built, read = kit.trainer(model := policy(lora=True), None, target_processing_class=tokenizer), []
    model.pretrained_model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0][0]))
    built.evaluate(prompt="Label it.")
    assert tokenizer.decode(read[0]).startswith("<user>Label it." if chats else "Label it.")


def test_a_target_that_was_saved_without_its_tokenizer_is_refused(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Save the tokenizer beside the model"):
        kit.trainer(target=str(tmp_path), task="generation")


def test_an_earlier_searchs_prompts_are_not_overwritten(tmp_path):
    kit.trainer(output_dir=str(tmp_path), max_steps=1).train()
    with pytest.raises(UsageError, match="an earlier search"):
        kit.trainer(output_dir=str(tmp_path)).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_dataset": kit.rows(0, 1)}, "There are 1 training rows"),
        ({"eval_dataset": []}, "`eval_dataset` has no rows"),
        ({"eval_dataset": kit.rows(0, 1)}, "`eval_dataset` has 1 row"),
        ({"train_dataset": [*kit.rows(0, 9), {"input": "3", "output": " "}]}, "Row 9 of `train.*: `output` is"),
        ({"input_column": "text"}, "no `text`, but input, output"),
        ({"verbalizers": {"odd": "Yes", "even": "yes!"}}, "'Yes' and 'yes!' clash"),
        ({"verbalizers": {"odd": "a", "evne": "b"}}, "the output 'even' is none of"),
        ({"train_dataset": [*kit.rows(0, 2), {"input": "3", "output": "Odd."}]}, "'Odd.' and 'odd' clash"),
        ({"task": "multiple_choice"}, "its `options` must be two or more"),
        ({"template": "{input}"}, "must contain {prompt}"),
        ({"patience": 0}, "`patience`"),
        ({"train_agent": "no"}, "`train_agent`"),
        ({"first_rows": 0}, "`first_rows`"),
        ({"per_input": True}, "must hold one instruction"),
        ({"max_prompt_tokens": 250}, "exceeds its 256 positions"),
        ({"ppo_kwargs": {"batch_size": 8}}, "cannot set `batch_size`"),
        ({"task": "generation", "metric": lambda answer, accepted: None}, "must give a finite number"),
        ({"task": "generation", "metric": lambda answer: 1}, "`metric` failed on the texts"),
        ({"task": "classification", "metric": "f1"}, "`metric` is for"),
        ({"task": "generation", "eval_dataset": [{"input": "1", "output": "a\nb"}] * 2}, "several lines"),
        ({"eval_dataset": [{"input": "1", "output": "odd", "answers": {"text": []}}] * 2}, "`answers` must be text"),
        ({"test_dataset": [{"input": "1", "output": 1}] * 2}, "2 rows of `test_dataset` have an output outside"),
        ({"verbalizers": {"odd": True, "even": False}}, "put yes and no in quotes"),
        ({"meta_prompt": "{example}"}, "must contain {examples}"),
        ({"output_column": "input"}, "are both `input`"),
        ({"target": "tests"}, "Cannot load the target `tests`"),
        ({"target": 5}, "`target` must be"),
    ],
)
def test_a_mistake_is_refused_before_the_target_is_called(settings, message):
    target = kit.Counting()
    with pytest.raises(UsageError, match=message):
        kit.trainer(**{"target": target} | settings)
    assert not target.texts
