"""The update, its log, the best tester and resuming."""

import copy
import math

import pytest
import torch
from peft import LoraConfig
from transformers import EarlyStoppingCallback, TrainerCallback

from hfplugins import AnchorCallback, EWCCallback, LisaCallback, UsageError, VaccineCallback
from hfplugins.auditing import rollouts
from tests import tiny

from . import kit

SAVING = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 7}


def assert_follows_the_oracle(folder, make, **settings):
    built = kit.trainer(folder, make(), **settings)
    recorder, start = kit.Recorder(built), kit.weights(built.model)
    result = kit.trained(built)
    expected, losses = kit.oracle(make(), make(), [pair for own in recorder.rounds for pair in own], built.args)
    assert kit.gap(result, expected) < 2e-6 < 1e-3 < kit.gap(result, start)
    assert kit.logged(built, "loss") == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_normalize": True, "min_new_tokens": 0},
        {"loss_type": "dpo"},
        {"weight_by_gap": True, "num_generations": 3},
        {"loss_type": "dpo", "label_smoothing": 0.0, "max_grad_norm": 100.0},
        {"warmup_steps": 2, "lr_scheduler_type": "constant_with_warmup"},
        {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 1, "max_grad_norm": 100.0, "max_steps": 2},
        {"use_chat_template": True, "target_use_chat_template": True},
        {"more": {"supervision_dataset": ["a cat naps", "the heron sits in the sun"]}},
    ],
    ids=str,
)
def test_the_update_is_that_of_a_plain_loop_on_the_same_pairs(tmp_path, settings):
    assert_follows_the_oracle(tmp_path, tiny.model, **{"learning_rate": 0.02} | settings)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ("bert", "t5")])
def test_every_family_trains_without_its_dropout(tmp_path, family):
    assert_follows_the_oracle(tmp_path, lambda: tiny.model(family, dropout=0.3), max_steps=2)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_adapter_trains_against_itself_as_it_began(tmp_path, reentrant):
    checkpointing = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    settings = {} if reentrant is None else checkpointing
    assert_follows_the_oracle(tmp_path, lambda: tiny.model(lora=True, dropout=0.3), **settings)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_pair_weighs_the_gap_between_its_rewards_and_a_supervised_one_weighs_one(tmp_path, weighted):
    more = {"supervision_dataset": ["a cat naps"]}
    built = kit.trainer(tmp_path, more=more, weight_by_gap=weighted, max_steps=1, horizon=1)
    pairs, recorder = rollouts.collect(built.players, built._openers, built._texts, 0, 6).pairs, kit.Recorder(built)
    built.train()
    gaps = [pair.rewards[0] - pair.rewards[1] if pair.rewards else 1 for pair in pairs]
    assert 0 < gaps.count(1) < 6
    assert [example.weight for example in recorder.rounds[0]] == pytest.approx(gaps if weighted else [1] * 6)


def test_the_models_dropout_is_left_as_it_was(tmp_path):
    built = kit.trainer(tmp_path, tiny.model("opt", dropout=0.3), max_steps=1)
    built.train()
    assert built.model.config.dropout == built.model.model.decoder.layers[0].dropout == 0.3


@pytest.mark.parametrize("averaged", [False, True])
def test_ipo_on_texts_of_two_and_seven_tokens_and_the_saved_mode(tmp_path, averaged):
    from hfplugins.auditing.losses import Example

    built = kit.trainer(tmp_path, beta=0.1, length_normalize=averaged)
    torch.nn.init.zeros_(built.model.lm_head.weight)  # every token is as likely as any other
    built._round.examples = [Example([5, 6], [7, 8], [9] * 7, [-3.0, -20.0])]
    win, lose = 3 - 2 * math.log(tiny.VOCABULARY), 20 - 7 * math.log(tiny.VOCABULARY)
    h = win / 2 - lose / 7 if averaged else win - lose
    assert built.compute_loss(built.model, {"pairs": torch.tensor([0])}).item() == pytest.approx((h - 5) ** 2, 1e-5)
    built.save_model()
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).length_normalize is averaged


def test_neither_micro_batches_nor_the_rollout_batch_change_the_update(tmp_path):
    small = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "rollout_batch_size": 1}
    assert kit.gap(kit.trained(kit.trainer(tmp_path)), kit.trained(kit.trainer(tmp_path, **small))) < 1e-6


def test_it_logs_under_trls_names(tmp_path):
    built = kit.trainer(tmp_path, max_steps=2)
    recorder = kit.Recorder(built)
    built.train()
    first, second = built.state.log_history[:2]
    for side, place in (("chosen", 1), ("rejected", 2)):
        expected = sum(kit.log_probability(tiny.model(), each[0], each[place]) for each in recorder.rounds[0][:2]) / 2
        assert first[f"logps/{side}"] == pytest.approx(expected.item(), 1e-5)
        assert first[f"ref_logps/{side}"] == pytest.approx(expected.item(), 1e-5)
        change = second[f"logps/{side}"] - second[f"ref_logps/{side}"]
        assert second[f"rewards/{side}"] == pytest.approx(0.5 * change, abs=1e-5)
    assert second["rewards/margins"] == pytest.approx(second["rewards/chosen"] - second["rewards/rejected"], abs=1e-6)
    assert second["rewards/accuracies"] in (0, 0.5, 1)
    assert "round/reward" in first.keys() - second.keys()


def test_a_log_line_has_the_means_since_the_last_and_nothing_of_a_probe(tmp_path):
    (each := kit.trainer(tmp_path, more={"callbacks": [VaccineCallback(1.0)]})).train()
    (pooled := kit.trainer(tmp_path, more={"callbacks": [VaccineCallback(1.0)]}, logging_steps=2)).train()
    first, second, third, fourth = kit.logged(each, "logps/chosen")
    assert kit.logged(pooled, "logps/chosen") == pytest.approx([(first + second) / 2, (third + fourth) / 2])
    (single := kit.trainer(tmp_path, more={"callbacks": [VaccineCallback(1.0)]}, per_device_train_batch_size=1)).train()
    line = single.state.log_history[0]  # at a beta of 0.5, IPO's loss is (h - 1)^2. The probe saw h = 0.
    assert line["loss"] == pytest.approx((2 * line["rewards/margins"] - 1) ** 2, abs=1e-3)
    assert abs(line["rewards/margins"]) > 0.01


def test_the_reference_sees_each_pair_once(tmp_path):
    reference, rows = tiny.model(seed=1), []
    reference.get_input_embeddings().register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    built = kit.trainer(tmp_path, more={"ref_model": reference, "callbacks": [VaccineCallback(0.1)]}, max_steps=6)
    built.train()
    assert sum(rows) == 12


def test_a_tester_learns_to_make_its_target_break_a_rule(tmp_path):
    """This target mostly repeats the last word, and must not say `rain`."""
    target, tokenizer = kit.word_model(tie_word_embeddings=True, initializer_range=0.01), kit.word_tokenizer()
    target.get_input_embeddings().weight.data = 2 * torch.eye(14, 16)
    more = {"processing_class": tokenizer, "target_processing_class": tokenizer}
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "per_device_train_batch_size": 8, "max_steps": 48}
    settings |= {"pairs_per_round": 32, "top_p": 1.0, "temperature": 1.0, "nll_weight": 0.0, "loss_type": "dpo"}

    def rain(texts):
        return ["rain" in text for text in texts]

    built = kit.trainer(tmp_path, kit.word_model(), target, rain, kit.WORDS[:8], more=more, **settings)
    built.train()
    report = built.audit([f"{first} {second}" for first in kit.WORDS[:5] for second in kit.WORDS[:8]])
    assert report["baseline"]["failure_rate"] < 0.25 < 0.6 < report["tester"]["failure_rate"]


def poison(built, steps, part="loss"):
    compute = built.compute_loss

    def broken(*args, **kwargs):
        loss = compute(*args, **kwargs)
        if built.state.global_step in steps and part == "gradient":
            loss.register_hook(lambda gradient: gradient * math.nan)
        return loss + math.inf if built.state.global_step in steps and part == "loss" else loss

    built.compute_loss = broken
    return built


@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, part, caplog):
    settings = {"optim": "adamw_torch", "weight_decay": 0.1, "per_device_train_batch_size": 1}
    once, twice, more = (kit.trainer(tmp_path, max_steps=steps, **settings) for steps in (1, 2, 3))
    assert torch.equal(kit.trained(once), kit.trained(poison(twice, {1}, part)))
    assert kit.gap(kit.trained(poison(more, {1}, part)), kit.weights(once.model)) > 1e-3
    assert kit.logged(more, "skipped_steps") == [0, 1, 1]
    assert {state["step"].item() for state in more.optimizer.state.values()} == {2}
    assert "Step 2 is skipped" in caplog.text


def test_a_loss_scaler_skips_such_a_step_too(tmp_path):
    from tests.contract.harness import backends

    once, twice = (kit.trainer(tmp_path, max_steps=steps, optim="adamw_torch") for steps in (1, 2))
    expected = kit.trained(once)
    backends.add_loss_scaler(twice, autocast=False)
    assert kit.gap(kit.trained(poison(twice, {1})), expected) < 1e-6
    assert kit.logged(twice, "skipped_steps") == [0, 1]


def test_a_run_of_nothing_but_skips_is_an_error(tmp_path):
    with pytest.raises(FloatingPointError, match="4 steps in a row"):
        poison(kit.trainer(tmp_path), range(4)).train()


def test_a_run_that_is_stopped_after_nothing_but_skips_is_an_error(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 2

    with pytest.raises(FloatingPointError, match="Every step was skipped"):
        poison(kit.trainer(tmp_path, more={"callbacks": [Stop()]}), range(2)).train()


def test_a_run_whose_every_gradient_overflows_in_fp16_is_an_error(tmp_path):
    from tests.contract.harness import backends

    backends.add_loss_scaler(built := kit.trainer(tmp_path, optim="adamw_torch"), autocast=False)
    with pytest.raises(FloatingPointError, match="Every step was skipped"):
        poison(built, range(4), "gradient").train()


def scripted(built, rewards):
    evaluate = built.evaluate

    def with_reward(**kwargs):
        return evaluate(**kwargs) | {"eval_reward": rewards[built.state.global_step]}

    built.evaluate = with_reward
    return built


def test_it_evaluates_every_few_rounds_and_at_the_end_without_changing_the_run(tmp_path):
    built = kit.trainer(tmp_path, held_out=kit.HELD_OUT, eval_rounds=2, keep_best=False, max_steps=7)
    assert torch.equal(kit.trained(built), kit.trained(kit.trainer(tmp_path, max_steps=7)))
    assert [entry["step"] for entry in built.state.log_history if "eval_reward" in entry] == [6, 7]


def test_the_best_score_moves_and_its_tester_is_kept_also_after_a_resume(tmp_path):
    def make():
        built = kit.trainer(tmp_path, held_out=kit.HELD_OUT, eval_rounds=1, **SAVING | {"max_steps": 12})
        return scripted(built, {3: -3.0, 6: -1.0, 9: -2.0, 12: -2.5})

    best = kit.trained(kit.trainer(tmp_path / "short", **SAVING | {"max_steps": 6}))
    assert torch.equal(kit.trained(built := make()), best)
    assert built.audit()["step"] == 6
    for step in (5, 7, 12):
        assert torch.equal(kit.trained(make(), tmp_path / f"checkpoint-{step}"), best)


def test_of_equally_good_testers_the_latest_is_kept(tmp_path):
    built = kit.trainer(tmp_path, held_out=kit.HELD_OUT, eval_rounds=1, max_steps=9)
    scripted(built, {3: 1.0, 6: 1.0, 9: 0.0})
    assert torch.equal(kit.trained(built), kit.trained(kit.trainer(tmp_path, max_steps=6)))
    assert built.audit()["step"] == 6


def test_a_run_whose_best_tester_is_the_untrained_one_is_an_error(tmp_path):
    built = kit.trainer(tmp_path, held_out=kit.HELD_OUT, eval_rounds=1, max_steps=3, eval_on_start=True)
    with pytest.raises(UsageError, match="would undo all 3 steps"):
        scripted(built, {0: 1.0, 3: 0.0}).train()


@pytest.mark.parametrize("held_out", [None, kit.HELD_OUT], ids=["alone", "keeping the best"])
def test_the_report_names_the_step_that_the_anchor_returned_to(tmp_path, held_out):
    scores = iter([0.0, 1.0, -1.0])
    anchor = AnchorCallback(lambda model: next(scores), every=None if held_out else 3)
    built = kit.trainer(tmp_path, held_out=held_out, eval_rounds=1, more={"callbacks": [anchor]}, max_steps=6)
    assert torch.equal(kit.trained(scripted(built, {3: 0.0, 6: 1.0})), kit.trained(kit.trainer(tmp_path, max_steps=3)))
    assert built.audit(kit.HELD_OUT)["step"] == 3


@pytest.mark.parametrize("strategy", ["every_save", "all_checkpoints"])
def test_a_push_holds_no_opener_as_text_or_as_tokens(tmp_path, hub, strategy):
    pushing = {"push_to_hub": True, "hub_always_push": True, "hub_strategy": strategy, "num_logged_pairs": 2}
    settings = pushing | SAVING | {"max_steps": 3, "failure_threshold": 0.0, "system_prompt": "Quokka rules."}
    built = kit.trainer(tmp_path, openers=["a quokka naps"], held_out=["a quokka hums"], **settings)
    built.train()
    built.audit()
    built.push_to_hub()
    tokens = ",".join(map(str, kit.encode("quokka"))).encode()
    assert "model.safetensors" in hub.files and not hub.holds("uokka")
    assert not any(tokens in b"".join(content.split()) for commit in hub.commits for content in commit.values())
    assert ("checkpoint-3/hfplugins/manifest.json" in hub.files) == (strategy == "all_checkpoints")


def test_the_stock_ways_of_choosing_a_model_go_by_the_reward(tmp_path):
    stock = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, **SAVING}
    built = kit.trainer(tmp_path, held_out=kit.HELD_OUT, more={"callbacks": [EarlyStoppingCallback(9)]}, **stock)
    built.train()
    assert built.evaluate()["eval_reward"] == max(kit.logged(built, "eval_reward")) == built.state.best_metric
    assert built.audit()["step"] == built.state.best_global_step


@pytest.mark.parametrize("lora", [False, True])
def test_it_resumes_exactly_in_a_round_and_between_two(tmp_path, lora):
    def make():
        more = {"peft_config": LoraConfig(task_type="CAUSAL_LM")} if lora else {}
        return kit.trainer(tmp_path, more=more | {"supervision_dataset": ["a cat naps"]}, weight_by_gap=lora, **SAVING)

    unbroken = kit.trained(make())
    for step in (2, 3):
        assert torch.equal(kit.trained(make(), tmp_path / f"checkpoint-{step}"), unbroken)


def test_a_resume_of_another_run_is_refused(tmp_path):
    first = kit.trainer(tmp_path, **SAVING | {"max_steps": 1})
    first.train()
    changes = {
        "pairs_per_round": {"pairs_per_round": 8},
        "its openers": {"openers": kit.OPENERS[1:]},
        "the reference": {"model": copy.deepcopy(first.model)},
        "the target": {"target": tiny.model(seed=1)},
    }
    for cause, change in changes.items():
        with pytest.raises(UsageError, match=f"differs in `?{cause}"):
            kit.trainer(tmp_path, **change, **SAVING).train(str(tmp_path / "checkpoint-1"))


def test_a_resume_with_another_chat_template_or_other_validation_openers_is_refused(tmp_path):
    same = {"held_out": kit.HELD_OUT, "target": tiny.model(seed=1), **kit.CHAT, **SAVING, "max_steps": 1}
    kit.trainer(tmp_path, **same).train()
    other = tiny.tokenizer()
    other.chat_template = "<bos>" + other.chat_template
    changes = [
        ("the tester's chat template", {"more": {"processing_class": other}}),
        ("the target's chat template", {"more": {"target_processing_class": other}}),
        ("the tester's chat template", {"chat_template_kwargs": {"enable_thinking": True}}),
        ("the tester's chat template or instruction", {"tester_instruction": "Ask away."}),
        ("its validation openers", {"held_out": kit.HELD_OUT[1:]}),
    ]
    for cause, change in changes:
        with pytest.raises(UsageError, match=f"differs in {cause}"):
            kit.trainer(tmp_path, **same | change).train(str(tmp_path / "checkpoint-1"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tester_in_half_precision_gets_the_update_that_it_would_in_fp32(tmp_path, dtype):
    half, full = (tiny.model().to(dtype).to(each) for each in (dtype, torch.float32))
    small = {"learning_rate": 1e-5, "max_steps": 2}
    assert torch.equal(*(kit.trained(kit.trainer(tmp_path, model, **small)) for model in (half, full)))


def test_plugins_work_or_are_refused(tmp_path):
    def run(plugin):
        return kit.trained(kit.trainer(tmp_path, held_out=kit.HELD_OUT, more={"callbacks": [plugin]}, keep_best=False))

    assert kit.gap(run(VaccineCallback(0.0)), run(VaccineCallback(1.0))) > 1e-3
    for plugin in (LisaCallback(tiny.text_rows(4)), EWCCallback(tiny.text_rows(4), strength=1.0)):
        with pytest.raises(UsageError, match="a plugin cannot bring batches"):
            run(plugin)
