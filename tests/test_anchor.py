"""The anchor with real scores, in one process."""

import copy
import math

import pytest
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from hfplugins import AnchorCallback, UsageError

from . import tiny
from .libraries import before
from .training import dpo_trainer, logged, sft_trainer, trained, trainer, weights

HELD_OUT = tiny.token_rows(8, seed=1)
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def held_out_loss(model):
    return model(**send_to_device(tiny.collate(HELD_OUT), model.device)).loss


def scripted(*scores):
    """The first is the starting model's."""
    remaining = iter(scores)
    return lambda model: next(remaining)


def evaluating(folder, *callbacks, **arguments):
    args = tiny.arguments(folder, **EVALUATING | arguments)
    return Trainer(tiny.model(), args, tiny.collate, tiny.token_rows(16), HELD_OUT, callbacks=list(callbacks))


class History(TrainerCallback):
    """The weights after each step."""

    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights.append(torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).cpu())


def test_a_run_that_its_learning_rate_ruins_is_saved(tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 6.0, "lr_scheduler_type": "linear", "warmup_steps": 200}
    start = held_out_loss(tiny.model())
    plain = trainer(tmp_path, max_steps=120, **settings)
    anchor = AnchorCallback(held_out_loss, greater_is_better=False, every=5)
    anchored = trainer(tmp_path, anchor, max_steps=120, **settings)
    plain.train()
    anchored.train()
    assert held_out_loss(anchored.model) < start - 1 < start < held_out_loss(plain.model)
    assert min(logged(anchored, f"anchor/{outcome}")[-1] for outcome in ("promotions", "rollbacks")) > 0


def test_each_outcome_is_taken_by_the_threshold_and_logged(tmp_path):
    history, scores = History(), scripted(1.0, 1.5, 1.55, 1.45, 1.3, math.nan)
    built = trainer(tmp_path, AnchorCallback(scores, every=1, threshold=0.1), history, max_steps=5)
    built.train()
    assert logged(built, "anchor/delta") == pytest.approx([0.5, 0.05, -0.05, -0.2, -math.inf])
    assert logged(built, "anchor/anchor_score") == [1.0, 1.5, 1.5, 1.5, 1.5]
    assert [logged(built, f"anchor/{key}")[-1] for key in ("promotions", "holds", "rollbacks")] == [1, 2, 2]
    assert [torch.equal(each, history.weights[2]) for each in history.weights] == [False, False, True, True, True]


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "adafactor", "rmsprop", "adagrad"])
def test_after_a_rollback_the_optimizer_is_as_new(tmp_path, optim):
    history, settings = History(), {"optim": optim, "learning_rate": 0.01, "rows": tiny.token_rows(1) * 2}
    trainer(tmp_path, AnchorCallback(scripted(0, -1, 0), every=2), history, **settings).train()
    assert torch.equal(history.weights[2], history.weights[0])
    assert not torch.equal(history.weights[1], history.weights[0])


def test_weights_that_are_no_longer_finite_are_rolled_back(tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 1e30}
    assert not trained(trainer(tmp_path, **settings)).isfinite().all()
    built = trainer(tmp_path, AnchorCallback(held_out_loss, greater_is_better=False, every=3), **settings)
    with pytest.raises(UsageError, match="undid all 4 steps"):
        built.train()
    assert torch.equal(weights(built), weights(trainer(tmp_path)))


def test_a_starting_score_that_is_not_finite_is_beaten_by_any_other(tmp_path, caplog):
    built = trainer(tmp_path, AnchorCallback(scripted(math.nan, -9.0), every=4))
    built.train()
    assert logged(built, "anchor/promotions") == [1]
    assert "starting score is nan" in caplog.text


def test_the_last_checkpoint_holds_what_the_last_check_left(tmp_path):
    built = trainer(tmp_path, AnchorCallback(scripted(0, 1, 0), every=3), history := History(), save_strategy="steps")
    built.train()
    saved = type(built.model).from_pretrained(tmp_path / "checkpoint-4")
    assert torch.equal(weights(trainer(tmp_path, model=saved)), history.weights[2])


def test_a_run_that_stops_early_gets_a_last_check(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    built = trainer(tmp_path, AnchorCallback(scripted(0, 1, 0), every=2), Stop(), history := History())
    assert torch.equal(trained(built), history.weights[1])
    assert logged(built, "anchor/rollbacks") == [0, 1]


def test_rescoring_runs_the_anchors_weights_on_the_same_random_numbers_and_leaves_no_trace(tmp_path):
    def sampled(model):
        return held_out_loss(model) + 100 * torch.rand(())

    runs = [
        trainer(tmp_path, AnchorCallback(score, every=1, threshold=50, rescore=True))
        for score in (sampled, held_out_loss)
    ]
    assert torch.equal(trained(runs[0]), trained(trainer(tmp_path)))
    runs[1].train()
    assert logged(runs[0], "anchor/delta") == pytest.approx(logged(runs[1], "anchor/delta"), abs=1e-4)
    assert len(set(logged(runs[0], "anchor/anchor_score"))) == 4
    assert logged(runs[1], "anchor/anchor_score") == pytest.approx([held_out_loss(tiny.model()).item()] * 4)


@pytest.mark.parametrize("metric", ["loss", "eval_loss"])
def test_a_metric_is_read_from_the_trainers_evaluations_and_a_loss_is_better_lower(tmp_path, metric):
    built = evaluating(tmp_path, AnchorCallback(metric=metric, threshold=0), max_steps=5)
    built.train()
    assert logged(built, "anchor/score") == logged(built, "eval_loss")
    pairs = zip(logged(built, "anchor/anchor_score"), logged(built, "eval_loss"), strict=True)
    assert logged(built, "anchor/delta") == [anchor - loss for anchor, loss in pairs]


def test_the_anchors_own_evaluations_are_hidden_from_loggers_and_early_stopping(tmp_path):
    stopping = EarlyStoppingCallback(2, early_stopping_threshold=9)
    anchor = AnchorCallback(metric="loss", every=1, rescore=True)
    built = evaluating(tmp_path, anchor, stopping, eval_steps=4, metric_for_best_model="loss")
    built.train()
    assert (len(logged(built, "anchor/score")), len(logged(built, "eval_loss"))) == (4, 1)
    assert len(logged(built, "loss")) == 4


def test_trls_own_metrics_stay_in_their_lines(tmp_path):
    anchored, plain = sft_trainer(tmp_path, AnchorCallback(lambda model: 0, every=1)), sft_trainer(tmp_path)
    for each in (anchored, plain):
        each.train()
    lines = [[line for line in each.state.log_history if "loss" in line] for each in (anchored, plain)]
    assert lines[0] == lines[1]


def test_a_sampled_metric_is_rescored_on_the_same_random_numbers(tmp_path):
    built = evaluating(tmp_path, AnchorCallback(metric="luck", rescore=True))
    built.compute_metrics = lambda prediction: {"luck": torch.rand(()).item()}
    built.train()
    assert logged(built, "anchor/delta") == [0, 0]


def test_a_run_with_a_metric_resumes_exactly(tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 0.1, "max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    unbroken = evaluating(tmp_path, AnchorCallback(metric="loss"), **settings)
    unbroken.train()
    assert logged(unbroken, "anchor/rollbacks")[-1] > 0
    for step in (2, 3, 8):
        resumed = evaluating(tmp_path / "again", AnchorCallback(metric="loss"), **settings)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert torch.equal(weights(resumed), weights(unbroken))
        assert logged(resumed, "anchor/delta") == logged(unbroken, "anchor/delta")


def preferences(folder, kind, *callbacks, **arguments):
    """A DPO trainer with each kind of reference that TRL has."""
    model, keywords = tiny.model(), {}
    if kind == "second_model":
        keywords["ref_model"] = tiny.model()
    elif kind == "adapter_off":
        torch.manual_seed(0)
        keywords["peft_config"] = LoraConfig(r=3, target_modules="all-linear", modules_to_save=["norm"])
    else:
        model = tiny.with_lora(model, modules_to_save=["norm"])
    rows = Dataset.from_list(tiny.preference_rows(1) * 2)
    args = tiny.arguments(folder, DPOConfig, **{"learning_rate": 1.0, **arguments})
    keywords |= {"train_dataset": rows, "eval_dataset": rows, "processing_class": tiny.tokenizer()}
    return DPOTrainer(model, args=args, callbacks=list(callbacks), **keywords)


REFERENCES = ["second_model", "adapter_off", "ref_adapter"]


@pytest.mark.parametrize("ways", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("kind", REFERENCES)
def test_dpos_reference_is_the_policy_after_a_promotion_or_rollback_and_then_stays(tmp_path, kind, ways):
    anchor = AnchorCallback(scripted(0, 0, 1, 1, 0, 1), every=1, update_reference=True)
    built = preferences(tmp_path, kind, anchor, max_steps=5, **ways)
    built.train()
    assert [abs(loss - math.log(2)) < 1e-6 for loss in logged(built, "loss")] == [True, False, True, False, True]
    assert "disable_adapter" not in vars(built.model)


@before(trl="0.29")
@pytest.mark.parametrize("setting", [{"ref_adapter_name": "default"}, {"reference_free": True}], ids=str)
def test_a_reference_that_an_older_dpo_keeps_elsewhere_is_refused(tmp_path, setting):
    built = preferences(tmp_path, "adapter_off", AnchorCallback(**FOLLOWING), **setting)
    with pytest.raises(UsageError, match="cannot find it"):
        built.train()


def test_dpos_loss_as_the_metric_is_compared_under_the_moved_reference(tmp_path):
    anchor = AnchorCallback(metric="loss", threshold=1e-4, update_reference=True)
    built = preferences(tmp_path, "adapter_off", anchor, **EVALUATING)
    built.train()
    assert logged(built, "anchor/anchor_score") == pytest.approx([math.log(2)] * 2)
    assert logged(built, "anchor/promotions") == [1, 2]


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_moved_reference_resumes_exactly(tmp_path, kind):
    def build(folder):
        anchor = AnchorCallback(metric="loss", every=2, threshold=1e-4, update_reference=True)
        return preferences(folder, kind, anchor, learning_rate=0.1, max_steps=6, save_strategy="steps", save_steps=3)

    unbroken, resumed = build(tmp_path), build(tmp_path / "again")
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert logged(unbroken, "anchor/promotions") == [1, 2, 3]
    assert torch.equal(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("lora", [False, True])
def test_grpos_kl_is_measured_from_the_anchor(tmp_path, lora):
    settings = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "learning_rate": 1.0}
    built = GRPOTrainer(
        str(tiny.save_model(tmp_path / "model")),
        lambda completion_ids, **kwargs: [float(sum(ids)) for ids in completion_ids],
        tiny.arguments(tmp_path, GRPOConfig, **settings),
        Dataset.from_list([{"prompt": row["prompt"]} for row in tiny.text_rows(8)]),
        peft_config=LoraConfig(r=3, target_modules="all-linear") if lora else None,
        callbacks=[AnchorCallback(scripted(0, 0, 1, 1, 1), every=1, update_reference=True)],
    )
    built.train()
    assert [kl < 1e-9 for kl in logged(built, "kl")] == [True, False, True, False]


class PackedLinear(torch.nn.Linear):
    """Stands for a quantised layer: its weight is bytes, on which arithmetic makes no sense."""

    def forward(self, x):
        return torch.nn.functional.linear(x, (self.packed.float() - 128) / 512)


def test_a_quantised_base_is_never_copied_or_written(tmp_path):
    model = tiny.model()
    for layer in model.model.layers:
        layer.mlp.up_proj.__class__ = PackedLinear
        packed = (layer.mlp.up_proj.weight * 512 + 128).clamp(0, 255).to(torch.uint8)
        layer.mlp.up_proj.packed = torch.nn.Parameter(packed, requires_grad=False)
    model = tiny.with_lora(model).to(tiny.DEVICE)
    base = {name: (copy.deepcopy(p), p._version) for name, p in model.named_parameters() if "lora_" not in name}
    anchor = AnchorCallback(scripted(0, 1, 0), every=2, update_reference=True)
    built = dpo_trainer(tmp_path, anchor, model=model)
    built.train()
    assert logged(built, "loss")[0] == pytest.approx(math.log(2))
    assert logged(built, "anchor/rollbacks") == [0, 1]
    assert all("lora_" in name for name in anchor._anchor)
    for name, (start, version) in base.items():
        assert torch.equal(model.get_parameter(name), start) and model.get_parameter(name)._version == version


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one score"),
        ({"score_fn": len, "metric": "loss"}, "one score"),
        ({"score_fn": "loss"}, "must be a function"),
        ({"metric": "rewards/accuracies", "update_reference": True}, "nothing is ever rolled back"),
        ({"metric": "loss", "every": 0}, "`every`"),
        ({"metric": "loss", "threshold": -1}, "`threshold`"),
        ({"metric": "loss", "rollback": "false"}, "`rollback`"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        AnchorCallback(**options)


def with_vllm(folder, anchor):
    built = evaluating(folder, anchor)
    built.args.use_vllm = True
    return built


FOLLOWING = {"score_fn": held_out_loss, "every": 1, "update_reference": True}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (trainer, {"score_fn": held_out_loss}, "never evaluates"),
        (trainer, {"metric": "loss", "every": 1}, "no `eval_dataset`"),
        (evaluating, {"metric": "accuracy"}, "no metric `accuracy`. It has: eval_loss"),
        (trainer, {"score_fn": lambda model: None, "every": 1}, "one number"),
        (trainer, {"score_fn": lambda model: torch.ones(2), "every": 1}, "one number"),
        (with_vllm, {"metric": "loss"}, "Turn `use_vllm` off"),
        (sft_trainer, FOLLOWING, "Turn it off for SFTTrainer"),
        (lambda *a: preferences(a[0], "second_model", a[1], sync_ref_model=True), FOLLOWING, "sync_ref_model"),
        (lambda *a: preferences(a[0], "ref_adapter", a[1], precompute_ref_log_probs=True), FOLLOWING, "precompute"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, build, options, message):
    built = build(tmp_path, AnchorCallback(**options))
    with pytest.raises(UsageError, match=message):
        built.train()
    assert built.state.global_step == 0


def test_a_resume_that_would_compare_scores_of_two_kinds_is_refused(tmp_path):
    evaluating(tmp_path, AnchorCallback(metric="loss"), save_strategy="steps", save_steps=2).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(UsageError, match="a score by lowest loss, and this run's would be by highest runtime"):
        evaluating(tmp_path, AnchorCallback(metric="runtime")).train(checkpoint)
    assert evaluating(tmp_path, AnchorCallback(metric="eval_loss", threshold=0)).train(checkpoint).global_step == 4
