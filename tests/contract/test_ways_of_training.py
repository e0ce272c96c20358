"""Point 4: accumulation, activation checkpointing, tied embeddings, packing, streaming and compilation."""

import pytest
import torch
from accelerate.utils import is_compiled_module
from datasets import Dataset
from transformers import TrainerCallback

from tests import tiny
from tests.libraries import checkpointing

from .harness.case import Case
from .harness.methods import GENERAL, METHODS, VARIANTS, group_cases, method_spec, options
from .harness.runs import (
    LEAST_EFFECT,
    TOLERANCE,
    assert_matches_oracle,
    assert_same_update,
    build_model,
    build_plugins,
    build_trainer,
    difference,
    outcome,
    trained,
)


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("case", group_cases(rows=11, max_grad_norm=0), ids=str)
def test_the_methods_match_their_oracles_at_any_accumulation(case, window):
    assert_matches_oracle(case.but(window=window))


@pytest.mark.parametrize("setting", [s for s in METHODS + VARIANTS if s in method_spec(s).batch_invariant])
def test_one_batch_of_eight_equals_four_of_two(setting, tmp_path):
    case = Case((setting,), rows=16, max_grad_norm=0)
    trainer = build_trainer(case.but(window=1), tmp_path, per_device_train_batch_size=8)
    trainer.train()
    assert_same_update(case, outcome(trainer), trained(case))


@pytest.mark.parametrize("mode", ["reentrant", "non_reentrant"])
@pytest.mark.parametrize("case", dict.fromkeys([*group_cases(), *group_cases(lora=True)]), ids=str)
def test_activation_checkpointing_does_not_change_the_update_even_with_dropout(case, mode, tmp_path):
    case = case.but(dropout=0.1, checkpointing=mode)
    trainer = build_trainer(case, tmp_path)
    trainer.train()
    assert getattr(trainer.model, checkpointing("is_activation_checkpointing"))
    assert_same_update(case, outcome(trainer), trained(case.baseline))


@pytest.mark.parametrize("mode", ["reentrant", "non_reentrant"])
def test_recomputation_tells_two_calls_of_the_model_apart(mode):
    case = Case(GENERAL, host="two_passes", checkpointing=mode)
    assert_same_update(case, trained(case), trained(case.baseline))


@pytest.mark.parametrize("case", group_cases(tied=True), ids=str)
def test_the_methods_match_their_oracles_with_tied_embeddings(case):
    assert "lm_head.weight" not in trained(case).weights
    assert_matches_oracle(case)


@pytest.mark.parametrize("case", group_cases(host="packed", lora=True, rows=24), ids=str)
def test_the_methods_match_their_oracles_on_packed_rows(case):
    batch = trained(case.stock).windows[0][0]
    assert (batch["position_ids"] == 0).sum() > len(batch["input_ids"])
    assert_matches_oracle(case)


def test_streamed_training_data_gives_the_same_update(tmp_path):
    case, rows = Case(GENERAL, rows=32), tiny.token_rows(32)
    listed = build_trainer(case, tmp_path, train_sampling_strategy="sequential")
    listed.train()
    stream = Dataset.from_list(rows).to_iterable_dataset()
    streamed = build_trainer(case, tmp_path, keywords={"train_dataset": stream})
    streamed.train()
    stock = build_trainer(case.stock, tmp_path, train_sampling_strategy="sequential")
    stock.train()
    assert difference(outcome(streamed), outcome(listed)) <= TOLERANCE
    assert difference(outcome(streamed), outcome(stock)) > LEAST_EFFECT


@pytest.mark.parametrize("method", [name for name in METHODS if name != "safe_lora"])  # which acts after training
def test_torch_compile_does_not_change_the_update(method, tmp_path):
    case = Case((method,), compiled=True)
    trainer = build_trainer(case, tmp_path)
    trainer.train()
    assert is_compiled_module(trainer.model_wrapped)
    assert_same_update(case, outcome(trainer), trained(case.baseline))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "safe_lora"])  # which acts after training
def test_a_plugin_takes_effect_on_a_model_that_was_compiled_and_run_before(method, tmp_path):
    """Compiled code skips the hooks that are added after it was traced."""
    case = Case((method,))
    tracing = build_trainer(case.stock, tmp_path, learning_rate=0.0)
    for layer in tracing.model.get_decoder().layers:
        layer.self_attn.compile(backend="aot_eager", dynamic=True)
    tracing.train()
    trainer = build_trainer(case, tmp_path, keywords={"model": tracing.model})
    trainer.train()
    assert_same_update(case, outcome(trainer), trained(case))


@pytest.mark.parametrize("case", group_cases()[:2], ids=str)  # Safe LoRA acts after the last evaluation
def test_evaluation_during_training_is_unperturbed_and_changes_nothing(case, tmp_path):
    rows = tiny.token_rows(2, seed=2)
    trainer = build_trainer(case, tmp_path, keywords={"eval_dataset": rows}, eval_strategy="steps", eval_steps=1)
    trainer.train()
    assert_same_update(case, outcome(trainer), trained(case))
    last = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line][-1]
    with torch.no_grad():
        assert last == pytest.approx(float(trainer.model.cpu()(**tiny.collate(rows)).loss), abs=1e-5)


class _Logger(TrainerCallback):
    def __init__(self):
        self.lines = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.lines.append(dict(logs))


@pytest.mark.parametrize("window", [1, 4])
def test_an_earlier_logger_gets_the_task_loss_and_each_penalty_apart(window, tmp_path):
    case, logger = Case(("pull_to_start", "ewc"), window=window, steps=2), _Logger()
    build_trainer(case, tmp_path, keywords={"callbacks": [logger, *build_plugins(case)]}).train()
    line = logger.lines[1]
    # The pull is zero in the first step, so the second starts where the stock trainer's does.
    moved, start = trained(case.stock.but(steps=1)).weights, dict(build_model(case).named_parameters())
    distance = sum(float((moved[name] - start[name].detach()).square().sum()) for name in moved)
    assert line["loss"] == pytest.approx(trained(case.stock).logs[1]["loss"])
    assert line["pull_to_start/penalty"] == pytest.approx(options("pull_to_start")["strength"] / 2 * distance, rel=1e-4)
    assert line["ewc/penalty"] > 0
    assert line["total_loss"] == pytest.approx(line["loss"] + line["pull_to_start/penalty"] + line["ewc/penalty"])
