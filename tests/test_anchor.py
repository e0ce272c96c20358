"""The anchor with real scores, in one process."""

import copy
import math
from itertools import chain

import pytest
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.optimization import Adafactor, AdafactorSchedule
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from hfplugins import AnchorCallback, UsageError

from . import tiny
from .libraries import before
from .test_non_finite import failing
from .training import dpo_trainer, logged, sft_trainer, trained, trainer, weights

HELD_OUT = tiny.token_rows(8, seed=1)
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def held_out_loss(model):
    return model(**send_to_device(tiny.collate(HELD_OUT), model.device)).loss


def scripted(*scores):
    """The first is the starting model's."""
    remaining = iter(scores)
    return lambda model: next(remaining)


def exact(*scores):
    """As `scripted`, but weights that were scored before get the same score again."""
    remaining, known = iter(scores), {}

    def score(model):
        key = sum(float(p.double().square().sum()) for p in model.parameters())
        return known[key] if key in known else known.setdefault(key, next(remaining))

    return score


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


def test_a_rate_that_harms_from_the_first_step_is_lowered_until_the_run_learns(tmp_path):
    def build(**options):
        anchor = AnchorCallback(held_out_loss, greater_is_better=False, every=5, **options)
        return trainer(tmp_path, anchor, optim="adamw_torch", learning_rate=1.0, max_steps=50)

    with pytest.raises(UsageError, match="undid all 50 steps"):
        build(backoff=1).train()
    (built := build()).train()
    assert held_out_loss(built.model) < held_out_loss(tiny.model()) - 1


@pytest.mark.parametrize(
    ("scores", "scales"),
    [
        pytest.param((-1, 0, -1, 1, 0, 1), [1] * 6, id="single rollbacks change nothing"),
        pytest.param((-1, -1, -1, 1, 0, 2), [1, 0.1, 0.01, 0.01, 0.01, 0.01], id="a rate that gains is kept"),
        pytest.param((-1, -1, 0, 0, 0, 0), [1, 0.1, 0.2, 0.4, 0.8, 1], id="holds give it back"),
        pytest.param((-1,) * 5 + (0,), [1, 0.1, 0.01, 0.001, 0.001, 0.002], id="it has a floor"),
    ],
)
def test_the_rate_follows_the_outcomes(tmp_path, scores, scales):
    built = trainer(tmp_path, AnchorCallback(exact(0, *scores), every=1), max_steps=len(scores))
    built.train()
    assert logged(built, "anchor/lr_scale") == pytest.approx(scales)


def test_a_stretch_of_corrupt_rows_is_undone_and_the_rate_comes_back(tmp_path):
    rows = tiny.token_rows(160)
    for row in rows[60:84]:
        row["labels"] = [5] * len(row["labels"])
    settings = {"rows": rows, "train_sampling_strategy": "sequential", "learning_rate": 0.3}
    anchor = AnchorCallback(held_out_loss, greater_is_better=False, every=3, threshold=0.2)
    (built := trainer(tmp_path, anchor, max_steps=72, **settings)).train()
    scales = logged(built, "anchor/lr_scale")
    assert min(scales) < 1 == scales[9] == scales[-1]


def test_a_lucky_score_that_no_weights_reach_again_leaves_the_rate_alone(tmp_path):
    built = trainer(tmp_path, AnchorCallback(scripted(0, 9, *[0] * 20), every=1), max_steps=8)
    built.train()
    assert (logged(built, "anchor/rollbacks")[-1], set(logged(built, "anchor/lr_scale"))) == (7, {1})


@pytest.mark.parametrize(("restored", "scale"), [(-0.5, 1), (0.5, 1), (-0.1, 0.1), (0.1, 0.1)])
def test_a_drop_lowers_the_rate_only_if_it_stands_out_from_the_noise(tmp_path, restored, scale):
    built = trainer(tmp_path, AnchorCallback(scripted(0, -1, -1, restored, 1), every=1), max_steps=3)
    built.train()
    assert logged(built, "anchor/lr_scale") == [1, scale, scale]


SCHEDULES = {
    "of the step": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "of the last rate": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_lowered_rate_multiplies_each_groups_schedule_and_leaves_no_trace(tmp_path, schedule):
    def run(*scores, **options):
        anchor = AnchorCallback(exact(0, -1, -1, *scores), every=1, **options)
        built = trainer(tmp_path, anchor, seen := History(), rows=tiny.token_rows(1) * 2, max_steps=5)
        first, *rest = built.model.parameters()
        built.optimizer = optimizer = torch.optim.SGD([{"params": [first], "lr": 0.5}, {"params": rest}], lr=0.1)
        built.lr_scheduler = SCHEDULES[schedule](optimizer)
        own = optimizer.step
        built.train()
        assert optimizer.step is own and "step" not in vars(built.optimizer)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.5 * 0.9**5, 0.1 * 0.9**5])
        return seen.weights[4] - seen.weights[3]

    whole = run(-1, -1, 1, backoff=1)
    assert whole.abs().max() > 1e-3
    torch.testing.assert_close(run(-1, -1, 1, backoff=0.5), whole / 8, atol=1e-6, rtol=0)


def test_an_optimizer_that_has_no_learning_rate_still_steps(tmp_path):
    built = trainer(tmp_path, AnchorCallback(exact(0, -1, -1, 1), every=1), max_steps=3)
    built.optimizer = Adafactor(built.model.parameters())
    built.lr_scheduler = AdafactorSchedule(built.optimizer)
    assert not torch.equal(trained(built), weights(trainer(tmp_path)))


def test_nans_lower_the_rate_though_the_checks_right_after_them_hold(tmp_path):
    built = trainer(tmp_path, AnchorCallback(lambda model: 0, every=2), cls=failing(2, 4), max_steps=6)
    built.train()
    assert logged(built, "anchor/lr_scale") == [1, 1, 0.1, 0.1, 0.2]


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_lowered_rate_resumes_exactly(tmp_path, step):
    def build(folder, *scores):
        settings = {"optim": "adamw_torch", "lr_scheduler_type": "cosine", "save_strategy": "steps", "save_steps": 1}
        return trainer(folder, AnchorCallback(scripted(*scores), every=1), max_steps=6, **settings)

    scores = [(0,), (1,), (0,), (0, 1), (0, 1), (1,), (2,)]  # by step, with those of the restored weights
    (unbroken := build(tmp_path, *chain(*scores))).train()
    (resumed := build(tmp_path / "again", *chain(*scores[step + 1 :]))).train(str(tmp_path / f"checkpoint-{step}"))
    assert logged(resumed, "anchor/lr_scale") == pytest.approx([1, 1, 0.1, 0.01, 0.02, 0.02])
    assert torch.equal(weights(resumed), weights(unbroken))


def test_a_resume_without_backoff_is_at_the_schedules_rate(tmp_path):
    def build(folder, *scores, **options):
        anchor = AnchorCallback(exact(*scores), every=1, **options)
        return trainer(folder, anchor, max_steps=3, save_strategy="steps", save_steps=2)

    build(tmp_path, 0, -1, -1, 1).train()
    (resumed := build(tmp_path / "again", 1, backoff=1)).train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(weights(resumed), trained(build(tmp_path / "never", 0, -1, -1, 1, backoff=1)))


def test_each_outcome_is_taken_by_the_threshold_and_logged(tmp_path):
    history, scores = History(), exact(1.0, 1.5, 1.55, 1.45, 1.3, math.nan)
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
        ({"metric": "loss", "backoff": 0}, "`backoff`"),
        ({"metric": "loss", "backoff": 2}, "`backoff`"),
        ({"metric": "loss", "backoff": "half"}, "`backoff`"),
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
