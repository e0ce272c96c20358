import warnings

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from hfplugins import UsageError
from hfplugins.ppo import create_reference_model
from tests import tiny

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def reference_logprobs(built):
    return torch.from_numpy(built.step(**kit.samples())["objective/ref_logprobs"])


def logprobs(model):
    return torch.from_numpy(kit.trainer(model).step(**kit.samples())["objective/logprobs"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (lambda: {"reference": "base"}, lambda: kit.policy()),
        (lambda: {"reference": "initial"}, lambda: kit.policy(lora=True)),
        (lambda: {"ref_model": kit.policy(seed=1)}, lambda: kit.policy(seed=1)),
    ],
    ids=["base", "initial", "given"],
)
def test_the_reference_of_an_adapter_is_the_one_asked_for_and_stays_put(settings, expected):
    built = kit.trainer(kit.policy(lora=True), **settings())
    first, second = reference_logprobs(built), reference_logprobs(built)
    torch.testing.assert_close(first, second)  # each step draws its own mini-batches
    assert torch.allclose(first, logprobs(expected()), atol=1e-6)
    assert built.step(**kit.samples())["objective/kl_nonnegative"] > 1e-4


def test_a_new_adapter_starts_at_zero_kl_and_a_ratio_of_one_despite_dropout():
    model = kit.policy(lora=True, dropout=0.5).train()
    for name, parameter in model.named_parameters():
        parameter.data.mul_("lora_B" not in name)
    with warnings.catch_warnings(action="error", category=UserWarning):
        stats = kit.trainer(model, reference=None, mini_batch_size=4, ppo_epochs=1).step(**kit.samples())
    assert stats["objective/kl"] == stats["objective/kl_nonnegative"] == 0
    assert stats["ppo/policy/ratio"] == pytest.approx(1, abs=1e-5)


def other_adapter():
    torch.manual_seed(0)
    return kit.policy(base=get_peft_model(tiny.model(), IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)))


@pytest.mark.parametrize("make", [lambda: kit.policy(lora=True), other_adapter], ids=["lora", "ia3"])
def test_by_default_the_kl_is_measured_from_a_trained_adapter_and_not_from_its_base(make):
    built = kit.trainer(make(), reference=None)
    for _ in range(2):
        assert torch.allclose(reference_logprobs(built), logprobs(make()), atol=1e-6)


def rewritten(init):
    torch.manual_seed(0)
    return kit.policy(base=get_peft_model(tiny.model(), LoraConfig(r=4, init_lora_weights=init)))


@pytest.mark.filterwarnings("ignore:The adapter has changed the weights")
@pytest.mark.parametrize("reference", [None, "base"])
@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora"])
def test_the_reference_of_an_adapter_that_rewrites_its_base_is_the_original_also_after_a_resume(
    tmp_path, init, reference
):
    first, second = (kit.trainer(rewritten(init), reference=reference) for _ in range(2))
    kit.stepped(first)
    first.save_state(tmp_path)
    second.load_state(tmp_path)
    for built in (first, second):
        assert torch.allclose(reference_logprobs(built), logprobs(kit.policy()), atol=1e-5)


def test_a_run_whose_reference_was_the_adapter_off_goes_on_with_that(tmp_path):
    kit.stepped(first := kit.trainer(kit.policy(lora=True), reference="base"))
    first.save_state(tmp_path / "first")
    (second := kit.trainer(kit.policy(lora=True), reference=None)).load_state(tmp_path / "first")
    second.save_state(tmp_path / "second")
    (third := kit.trainer(kit.policy(lora=True), reference=None)).load_state(tmp_path / "second")
    assert torch.allclose(reference_logprobs(third), logprobs(kit.policy()), atol=1e-6)


def test_what_the_user_froze_in_an_adapter_stays_frozen():
    model = kit.policy(lora=True)
    frozen = [parameter.requires_grad_(False) for name, parameter in model.named_parameters() if "lora_A" in name]
    kit.stepped(kit.trainer(model))
    assert not any(parameter.requires_grad for parameter in frozen)


@pytest.mark.parametrize(("family", "pattern"), [("gpt2", None), ("opt", None), ("llama", "layers.{layer}")])
def test_shared_layers_are_frozen_in_the_policy(family, pattern):
    model = kit.policy(family)
    reference = create_reference_model(model, num_shared_layers=1, pattern=pattern)
    kit.stepped(kit.trainer(model, ref_model=reference))
    moved = [name for name, p in model.named_parameters() if not torch.equal(p, reference.get_parameter(name))]
    assert any(".1." in name for name in moved)
    assert not any(".0." in name or "embed" in name or "wte" in name for name in moved)


def test_the_reference_stays_still_while_biases_outside_the_adapter_train():
    model = kit.policy(base=get_peft_model(tiny.model("gpt2"), LoraConfig(bias="all", fan_in_fan_out=True)))
    built = kit.trainer(model, learning_rate=1e-2)
    first, second = (built.step(**kit.samples())["objective/ref_logprobs"] for _ in range(2))
    assert abs(first - second).max() < 1e-5
    with pytest.raises(UsageError, match="no part of the adapter"):
        kit.trainer(kit.policy(base=tiny.with_lora(tiny.model(), bias="all")))
