"""Point 9: plugins work together, follow their model from run to run, and leave nothing behind."""

import subprocess
import sys
from itertools import combinations

import pytest
import torch
from transformers import TrainerCallback

from hfplugins import Plugin
from tests import tiny

from .harness.case import Case
from .harness.launch import Job
from .harness.methods import GENERAL, METHODS, RESTRICTED, VARIANTS, group_cases
from .harness.runs import (
    LEAST_EFFECT,
    TOLERANCE,
    assert_matches_oracle,
    assert_same_update,
    build_model,
    build_plugins,
    build_trainer,
    difference,
    oracle,
    outcome,
    refusal,
    trained,
)

ALL = Case(GENERAL)
TWO_OF_A_KIND = [(variant.partition(".")[0], variant) for variant in VARIANTS]


@pytest.mark.parametrize("pair", [*combinations(METHODS, 2), *TWO_OF_A_KIND], ids="+".join)
def test_two_plugins_match_their_oracles_combined(pair):
    assert_matches_oracle(case := Case(pair))
    assert all(difference(trained(case), trained(case.but(plugins=(alone,)))) > LEAST_EFFECT for alone in pair)


@pytest.mark.parametrize("plugins", [GENERAL, GENERAL[::-1], RESTRICTED], ids=["in_order", "reversed", "narrower"])
def test_all_plugins_at_once_match_their_oracles_combined(plugins):
    assert_matches_oracle(Case(plugins))


def test_two_plugins_that_replace_the_same_batches_are_refused(tmp_path):
    assert "both replace" in refusal(build_trainer(Case(("lisa", "lisa")), tmp_path))


def test_one_plugin_added_twice_is_refused(tmp_path):
    twice = build_plugins(Case(("pull_to_start",))) * 2
    assert "twice" in refusal(build_trainer(Case(), tmp_path, keywords={"callbacks": twice}))


@pytest.mark.parametrize("case", group_cases(), ids=str)
def test_a_second_train_keeps_the_first_anchor(case, tmp_path):
    trainer = build_trainer(case, tmp_path)
    trainer.train()
    trainer.train()
    assert difference(outcome(trainer), oracle(case, runs=2)) <= TOLERANCE
    assert difference(outcome(trainer), oracle(case.stock, runs=2)) > LEAST_EFFECT


def train_twice(case, folder):
    trainer = build_trainer(case, folder)
    trainer.train()
    trainer.train()
    return outcome(trainer)


# Under DeepSpeed the stock trainer itself fails in a second `train()`.
@pytest.mark.parametrize("job", [Job(train_twice, Case(("ewc",), backend=b)) for b in ("ddp", "fsdp2")], ids=str)
def test_a_second_train_keeps_the_first_anchor_on_two_ranks(job, launched):
    for rank in launched(job):
        assert rank.backend == job.case.backend
        assert difference(rank, oracle(job.case.baseline, runs=2)) <= TOLERANCE


@pytest.mark.parametrize("case", group_cases(), ids=str)
def test_a_new_model_from_model_init_resets_the_plugins(case, tmp_path):
    models = [*(tiny.model(seed=n, lora=case.lora) for n in (1, 2)), build_model(case)]  # the constructor takes one
    trainer = build_trainer(case, tmp_path, keywords={"model": None, "model_init": lambda: models.pop(0)})
    trainer.train()
    trainer.train()
    assert_same_update(case, outcome(trainer), trained(case))


class _AfterThreeSteps(TrainerCallback):
    def __init__(self, error):
        self.errors = [error]

    def on_substep_end(self, args, state, control, **kwargs):
        if state.global_step == 3 and self.errors:
            raise self.errors.pop()


def test_an_auto_find_batch_size_retry_keeps_the_first_anchor(tmp_path):
    case = Case((*GENERAL, "lisa.pull_only"))
    retried = build_trainer(case, tmp_path, auto_find_batch_size=True)
    retried.add_callback(_AfterThreeSteps(RuntimeError("CUDA out of memory.")))
    retried.train()

    def by_hand(keep_plugins):
        plugins = build_plugins(case)
        first = build_trainer(case, tmp_path, keywords={"callbacks": [*plugins, _AfterThreeSteps(InterruptedError())]})
        with pytest.raises(InterruptedError):
            first.train()
        keywords = {"model": first.model, "callbacks": plugins if keep_plugins else build_plugins(case)}
        second = build_trainer(case, tmp_path, keywords=keywords, per_device_train_batch_size=1)
        second.train()
        return outcome(second)

    assert difference(outcome(retried), by_hand(keep_plugins=True)) <= TOLERANCE
    assert difference(outcome(retried), by_hand(keep_plugins=False)) > LEAST_EFFECT


def hooks_and_patches(trainer):
    """The hooks on the model and its weights, and the functions set on the trainer and on what it drives."""
    handler, modules = trainer.callback_handler, dict(trainer.model.named_modules())
    callbacks = {type(c).__name__: c for c in handler.callbacks}
    parts = {"trainer": trainer, "handler": handler, "state": trainer.state, "accelerator": trainer.accelerator}
    traces = set()
    for label, part in {**modules, **callbacks, **parts, "wrapped": trainer.model_wrapped}.items():
        for name, value in vars(part).items():
            if name.endswith("_hooks") and value:
                traces.add((label, name, len(value)))
            elif "hfplugins" in name or (callable(value) and (hasattr(type(part), name) or "checkpoint" in name)):
                traces.add((label, name, str(getattr(value, "keywords", None) or "")))
    return traces | {(name, "hook") for name, weight in trainer.model.named_parameters() if weight._backward_hooks}


class _Failing(Plugin):
    """Raises from one of its hooks or events, or from a pass of the model."""

    def __init__(self, where, error=InterruptedError):
        self.where, self.error, self.passes = where, error, 0

    def fail_in(self, place):
        if place == self.where:
            raise self.error(place)

    def watch(self, model):
        def hook(module, args, output):
            self.passes += 1
            self.fail_in(f"forward{self.passes}")
            if output.requires_grad:
                output.register_hook(lambda gradient, count=self.passes: self.fail_in(f"backward{count}"))

        return model.model.norm.register_forward_hook(hook)

    def setup(self, host):
        self.fail_in("setup")

    def before_update(self, host):
        self.fail_in("before_update")

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.fail_in("on_epoch_begin")

    def on_save(self, args, state, control, **kwargs):
        self.fail_in("on_save")

    def on_evaluate(self, args, state, control, **kwargs):
        self.fail_in("on_evaluate")

    def on_train_end(self, args, state, control, **kwargs):
        self.fail_in("on_train_end")


def traces_left(case, folder, where=None, error=InterruptedError):
    """What a run leaves behind that a stock run does not."""
    settings = {"keywords": {"eval_dataset": tiny.token_rows(2)}, "eval_on_start": where == "on_evaluate"}
    stock = build_trainer(case.stock.but(steps=1), folder, **settings)
    stock.train()
    expected = hooks_and_patches(stock)
    trainer = build_trainer(case, folder, **settings, save_strategy="steps", save_steps=3)
    expected |= {each for each in hooks_and_patches(trainer) if each[0] == "AnchorCallback"}  # its scripted score
    trainer.add_callback(failing := _Failing(where, error))
    with failing.watch(trainer.model):
        if where is None:
            trainer.train()
        else:
            with pytest.raises(error, match=where):
                trainer.train()
    return hooks_and_patches(trainer) - expected


# EWC makes passes 1 to 5, Vaccine's probe is pass 6, the perturbed pass is 7, and Lookahead's first probe is 18.
PASSES = [f"{direction}{count}" for count in (1, 6, 7, 18) for direction in ("forward", "backward")]
EVENTS = ["setup", "before_update", "on_epoch_begin", "on_save", "on_evaluate", "on_train_end"]


@pytest.mark.parametrize("where", [None, *PASSES, *EVENTS])
def test_nothing_is_left_on_the_model_or_the_trainer_wherever_training_ends(where, tmp_path):
    assert traces_left(ALL.but(checkpointing="reentrant"), tmp_path, where) == set()


# The reference makes passes 1 to 4, the step 5 to 8, and Booster 9 to 12 and, on shifted weights, 13 to 16.
@pytest.mark.parametrize("where", [None, "forward1", "forward2", "forward5", "backward5", "forward9", "backward13"])
def test_nothing_is_left_by_a_reference_pass_weighted_tokens_or_a_simulated_step(where, tmp_path):
    assert traces_left(Case(RESTRICTED[:2], checkpointing="reentrant"), tmp_path, where) == set()


def test_nothing_is_left_after_a_keyboard_interrupt(tmp_path):
    assert traces_left(ALL, tmp_path, "forward7", KeyboardInterrupt) == set()


@pytest.mark.parametrize(
    "job", [Job(traces_left, ALL.but(backend=b), ("before_update",)) for b in ("zero2", "zero3", "fsdp2")], ids=str
)
def test_nothing_is_left_after_an_exception_on_two_ranks(job, launched):
    assert launched(job) == [set(), set()]


def test_an_exception_while_the_weights_are_shifted_leaves_them_as_they_were(tmp_path):
    case = Case(("lookahead",))
    trainer = build_trainer(case, tmp_path)
    with _Failing("forward9").watch(trainer.model), pytest.raises(InterruptedError):  # after 6 passes and 2 probes
        trainer.train()
    assert difference(outcome(trainer), trained(case.but(steps=1))) == 0


_LOAD = """
import sys
sys.modules["hfplugins"] = None
import torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(model(torch.arange(5, 12)[None]).logits, sys.argv[1] + "/logits.pt")
"""


def test_the_saved_model_loads_without_hfplugins_and_computes_the_same(tmp_path):
    trainer = build_trainer(ALL, tmp_path)
    trainer.train()
    trainer.save_model()
    subprocess.run([sys.executable, "-c", _LOAD, tmp_path], check=True, timeout=120)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), trainer.model.cpu()(torch.arange(5, 12)[None]).logits)
