"""Point 5: any trainer, whose own records a probe leaves alone."""

import pytest
import torch
from transformers import Trainer

import hfplugins
from hfplugins.errors import UsageError
from tests import tiny
from tests.libraries import needs

from .harness.case import Case
from .harness.hosts import HOSTS
from .harness.methods import CLASSES, METHODS, group_cases, method_spec, options
from .harness.runs import (
    assert_matches_oracle,
    build_plugins,
    build_trainer,
    difference,
    outcome,
    refusal,
    side_rows,
    trained,
)

OTHER_HOSTS = [host for host in HOSTS if host != "trainer"]
EVERY_VARIANT = ("two_passes", "packed", "dpo", "grpo")  # whose batches or passes a variant must tell apart
COUNTING_DPO = pytest.param("dpo", marks=needs(trl="0.29"))  # an older one logs no `num_tokens`
REFUSED = [Case((method,), host=host) for method in METHODS for host in method_spec(method).refused_hosts]
DROP_INS = [name for name in METHODS if CLASSES[name].__name__.replace("Callback", "Trainer") in hfplugins.__all__]


@pytest.mark.parametrize("host", OTHER_HOSTS)
def test_the_plain_loop_matches_each_stock_host(host):
    assert_matches_oracle(Case(host=host))


@pytest.mark.parametrize(
    "case", [c for h in OTHER_HOSTS for c in group_cases(host=h)[: 3 if h in EVERY_VARIANT else 2]], ids=str
)
def test_the_methods_match_their_oracles_on_each_host(case):
    assert_matches_oracle(case)


@pytest.mark.parametrize("case", [*group_cases(host="sft", lora=True), *group_cases(host="dpo", lora=True)], ids=str)
def test_the_methods_match_their_oracles_with_trls_default_checkpointing_and_lora(case):
    assert_matches_oracle(case.but(checkpointing="non_reentrant"))


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_a_host_that_cannot_work_is_refused_by_name_before_step_one(case, tmp_path):
    assert HOSTS[case.host].trainer.__name__ in refusal(build_trainer(case, tmp_path))


@pytest.mark.parametrize("host", ["sft", COUNTING_DPO, "grpo"])
def test_probes_leave_trls_metrics_and_token_counts_alone(host):
    """At its neutral setting, Lookahead still makes two probes for each micro-batch."""
    case = Case(("lookahead.neutral", "ewc.neutral"), host=host)
    for line, stock in zip(trained(case).logs, trained(case.stock).logs, strict=True):
        timeless = {key: value for key, value in stock.items() if key != "step_time"}
        assert "num_tokens" in timeless
        assert {key: line[key] for key in timeless} == pytest.approx(timeless, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("host", ["sft", COUNTING_DPO])
def test_vaccine_counts_each_token_once(host):
    case = Case(("vaccine",), host=host)
    assert trained(case).logged("num_tokens") == trained(case.stock).logged("num_tokens")


@pytest.mark.parametrize("case", group_cases(host="own_loss"), ids=str)
def test_probes_leave_a_subclasss_counters_and_a_models_buffers_alone(case, tmp_path):
    trainer = build_trainer(case, tmp_path)
    trainer.model.register_buffer("passes", torch.zeros(()))

    def count(model, args):
        model.passes += 1

    trainer.model.register_forward_pre_hook(count)
    trainer.train()
    assert (trainer.rows_seen, len(trainer.losses), trainer.model.passes) == (24, 12, 12)


class _DirectStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("method", METHODS)
def test_a_training_step_that_skips_compute_loss_works_or_is_refused_before_any_update(method, tmp_path):
    case = Case((method,), host="own_step")
    trainer = build_trainer(case, tmp_path)
    trainer.__class__ = type("DirectStepTrainer", (_DirectStep, type(trainer)), {})
    start = outcome(trainer)
    if {"before_pass", "adjust_loss"} & vars(CLASSES[method]).keys():
        with pytest.raises(UsageError, match=r"DirectStepTrainer\.training_step.*compute_loss"):
            trainer.train()
        assert difference(outcome(trainer), start) == 0
    else:
        trainer.train()
        assert difference(outcome(trainer), trained(case)) == 0


@pytest.mark.parametrize("way", ["add_callback", "attach"])
@pytest.mark.parametrize("case", group_cases(), ids=str)
def test_plugins_added_later_equal_those_given_to_the_constructor(case, way, tmp_path):
    trainer = build_trainer(case.stock, tmp_path)
    for plugin in build_plugins(case):
        trainer.add_callback(plugin) if way == "add_callback" else plugin.attach(trainer)
    trainer.train()
    assert difference(outcome(trainer), trained(case)) == 0


@pytest.mark.parametrize("method", DROP_INS)
def test_a_drop_in_trainer_equals_its_callback(method, tmp_path):
    case, dataset = Case((method,)), method_spec(method).dataset
    stock = build_trainer(case.stock, tmp_path)
    drop_in = getattr(hfplugins, CLASSES[method].__name__.replace("Callback", "Trainer"))
    keywords = {**options(method), **({dataset: side_rows(case)} if dataset else {})}
    trainer = drop_in(stock.model, stock.args, tiny.collate, stock.train_dataset, **keywords)
    trainer.train()
    assert isinstance(trainer, Trainer)
    assert difference(dict(trainer.model.cpu().named_parameters()), trained(case)) == 0
