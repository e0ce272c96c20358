"""Point 2: a method does nothing only at its neutral setting, and what cannot work is refused before step one."""

import inspect

import pytest
from accelerate import PartialState
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.distributed import DistributedConfig

from hfplugins.errors import UsageError
from tests import tiny
from tests.libraries import before

from .harness import backends
from .harness.case import Case
from .harness.launch import Job
from .harness.methods import CLASSES, GENERAL, METHODS, build_plugin, method_spec
from .harness.runs import (
    LEAST_EFFECT,
    TOLERANCE,
    build_plugins,
    build_trainer,
    difference,
    refusal,
    side_rows,
    train,
    trained,
)

NEUTRAL = Case(tuple(f"{method}.neutral" for method in METHODS), dropout=0.1)
WITH_TARGETS = [method for method in METHODS if "target_modules" in inspect.signature(CLASSES[method]).parameters]
WITH_DATA = [method for method in METHODS if method_spec(method).dataset]


@pytest.mark.parametrize("method", METHODS)
def test_a_method_equals_the_stock_trainer_at_its_neutral_setting_and_not_elsewhere(method):
    case = Case(lora=True, dropout=0.1)
    assert difference(trained(case), trained(case.but(dropout=0.0))) > LEAST_EFFECT
    assert difference(trained(case.but(plugins=(f"{method}.neutral",))), trained(case)) <= TOLERANCE
    assert difference(trained(case.but(plugins=(method,))), trained(case)) > LEAST_EFFECT


@pytest.mark.parametrize(
    ("job", "stock"),
    [(Job(train, NEUTRAL.but(backend=b)), Job(train, NEUTRAL.stock.but(backend=b))) for b in ("ddp", "zero3", "fsdp2")],
    ids=str,
)
def test_neutral_settings_equal_the_stock_trainer_with_dropout_on_two_ranks(job, stock, launched):
    for ours, theirs in zip(launched(job), launched(stock), strict=True):
        assert ours.backend == theirs.backend == job.case.backend
        assert difference(ours, theirs) <= TOLERANCE


@pytest.mark.parametrize("job", [Job(train, Case(("vaccine",), backend="zero3", steps=2))], ids=str)
def test_vaccines_perturbation_raises_the_loss_under_zero3(job, launched):
    for rank in launched(job):
        assert all(line["vaccine/perturbed_loss"] > line["vaccine/clean_loss"] + 1e-2 for line in rank.logs)


@pytest.mark.parametrize("method", WITH_TARGETS)
def test_target_modules_that_match_nothing_are_refused(method, tmp_path):
    plugin = build_plugin(method, side_rows(Case()), target_modules=["missing"])
    trainer = build_trainer(Case(), tmp_path, keywords={"callbacks": [plugin]})
    assert "matches no module" in refusal(trainer)


@pytest.mark.parametrize("method", WITH_TARGETS)
def test_target_modules_that_never_run_are_refused_before_any_update(method, tmp_path):
    plugin = build_plugin(method, side_rows(Case()), target_modules=["spare"])
    trainer = build_trainer(Case(unused=True), tmp_path, keywords={"callbacks": [plugin]})
    with pytest.raises(UsageError):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("method", WITH_DATA)
def test_an_empty_dataset_is_refused(method):
    with pytest.raises(UsageError, match=f"`{method_spec(method).dataset}` is empty"):
        build_plugin(method, [])


@pytest.mark.parametrize("method", WITH_DATA)
def test_a_dataset_with_nothing_to_learn_from_is_refused(method, tmp_path):
    rows = [{**row, "labels": [-100] * len(row["labels"])} for row in side_rows(Case())]
    trainer = build_trainer(Case(), tmp_path, keywords={"callbacks": [build_plugin(method, rows)]})
    assert method_spec(method).dataset in refusal(trainer)


class _Forwarding(TrainerCallback):
    def __init__(self, inner):
        self.on_train_begin = inner.on_train_begin


@pytest.mark.parametrize("method", METHODS)
def test_a_plugin_that_cannot_find_its_trainer_is_refused(method, tmp_path):
    hidden = _Forwarding(*build_plugins(Case((method,))))
    assert "attach" in refusal(build_trainer(Case(), tmp_path, keywords={"callbacks": [hidden]}))


def train_with_tensor_parallelism(case, folder):
    args = tiny.arguments(folder)
    tiny.model(num_key_value_heads=2, intermediate_size=32, vocab_size=40).save_pretrained(folder)
    PartialState().wait_for_everyone()
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    backends.set_multi_gpu_type()
    trainer = Trainer(model, args, tiny.collate, tiny.token_rows(8), callbacks=build_plugins(case))
    with pytest.raises(UsageError) as refused:
        trainer.train()
    return str(refused.value)


def train_with_deepspeeds_bf16_optimizer(case, folder):
    config = backends.training_arguments(case)["deepspeed"] | {"data_types": {"grad_accum_dtype": "fp32"}}
    return refusal(build_trainer(case, folder, deepspeed=config))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (Job(train_with_tensor_parallelism, Case(GENERAL, backend="ddp")), "Tensor"),
        (Job(train_with_deepspeeds_bf16_optimizer, Case(GENERAL, backend="zero1", precision="bf16")), "BF16"),
    ],
    ids=["ddp-tensor_parallel", "zero1-bf16_optimizer"],
)
def test_an_unsupported_back_end_is_refused_on_every_rank(job, cause, launched):
    assert all(cause in message and "Use " in message for message in launched(job))


def refuse(case, folder):
    return refusal(build_trainer(case, folder))


@before(deepspeed="0.19.9")
@pytest.mark.parametrize("job", [Job(refuse, Case(GENERAL, backend="zero2_offload", window=6))], ids=str)
def test_an_offload_that_would_drop_micro_batches_is_refused(job, launched):
    assert all("needs deepspeed 0.19.9 or later" in message for message in launched(job))
