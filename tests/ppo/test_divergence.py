"""Numbers that stop being finite."""

import math

import pytest
import torch

from hfplugins import UsageError
from hfplugins.ppo import AutoModelForCausalLMWithValueHead

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
ONE_UPDATE = {"ppo_epochs": 1, "mini_batch_size": kit.BATCH}


def saving(folder, model=None, **settings):
    return kit.looping(model, output_dir=str(folder), save_steps=1, save_total_limit=1, **ONE_UPDATE | settings)


def assert_stops_in_step_three(built, folder, error):
    with pytest.raises(error, match=r"step 3\. The last good checkpoint is .*checkpoint-2"):
        built.train()
    assert [path.name for path in folder.iterdir()] == ["checkpoint-2"]
    assert kit.weights(AutoModelForCausalLMWithValueHead.from_pretrained(folder / "checkpoint-2")).abs().max() < 10


def test_a_reward_that_is_nan_names_the_step_and_the_last_good_checkpoint(tmp_path):
    def reward(completions, trainer_state, **kwargs):
        return [math.nan if trainer_state.global_step == 2 else 1.0] * len(completions)

    assert_stops_in_step_three(saving(tmp_path, reward_funcs=reward), tmp_path, UsageError)


def test_a_gradient_that_is_nan_names_the_step_and_the_last_good_checkpoint(tmp_path):
    built = saving(tmp_path, model := kit.policy())
    model.v_head.summary.weight.register_hook(lambda g: g * math.nan if built.state.global_step == 2 else g)
    assert_stops_in_step_three(built, tmp_path, FloatingPointError)


@pytest.mark.parametrize("rate", [math.inf, 1e30], ids=["weights", "outputs"])
def test_an_update_that_overflows_is_not_saved_in_place_of_a_good_checkpoint(tmp_path, rate):
    model = kit.policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate if step == 2 else 1)
    built = saving(tmp_path, model, optimizer=optimizer, lr_scheduler=schedule, max_steps=3)
    assert_stops_in_step_three(built, tmp_path, FloatingPointError)


def test_a_run_whose_last_update_overflows_does_not_finish():
    with pytest.raises(FloatingPointError, match=r"step 1\. There is no checkpoint"):
        kit.looping(learning_rate=1e30, max_steps=1, **ONE_UPDATE).train()


@pytest.mark.parametrize("save", ["save_pretrained", "save_state"])
def test_weights_that_are_nan_are_never_saved(tmp_path, save):
    built = kit.trainer(model := kit.policy())
    model.v_head.summary.bias.data.fill_(math.nan)
    with pytest.raises(FloatingPointError, match=r"v_head\.summary\.bias"):
        getattr(built, save)(tmp_path)
    assert not list(tmp_path.iterdir())


def in_fp16(overflows, **settings):
    """Accelerate builds a loss scaler only for GPUs, so this one is put in by hand."""
    built = kit.looping(model := kit.policy(), **ONE_UPDATE | settings)
    accelerator, optimizer = built.accelerator, built.optimizer
    accelerator.scaler, accelerator.state._mixed_precision = torch.amp.GradScaler("cpu", init_scale=4.0), "fp16"
    optimizer.__init__(optimizer.optimizer, scaler=accelerator.scaler)
    model.v_head.summary.weight.register_hook(lambda g: g * math.inf if overflows(built.state.global_step) else g)
    return built


def test_steps_that_the_loss_scaler_skips_are_no_error():
    built = in_fp16(lambda step: step < 2, max_steps=3)
    built.train()
    assert built.accelerator.scaler.get_scale() == 1
    assert 0 < (kit.weights(built.model) - kit.weights(kit.policy())).abs().max() < 1


@pytest.mark.parametrize(("good", "steps", "message"), [(0, 2, "nothing was trained"), (1, 20, "at any loss scale")])
def test_a_run_in_which_the_loss_scaler_goes_on_skipping_does_not_finish(good, steps, message):
    with pytest.raises(FloatingPointError, match=message):
        in_fp16(lambda step: step >= good, max_steps=steps).train()
