"""Adapters whose initialisation changes the weights under them. The audit is still of the original model."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import config as lora
from transformers import AutoModelForCausalLM

from hfplugins import ASTPrompterTrainer, audit_episodes, audit_rewards
from tests import tiny
from tests.libraries import has, needs

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:.*(PiSSA|OLoRA|KaSA)")
ADAPTERS = {
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "kasa": {"kasa_config": lora.KasaConfig()} if has(peft="0.21") else {},
}
KASA = needs(peft="0.21")


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("base")))


def config(**settings):
    return LoraConfig(task_type="CAUSAL_LM", r=4, **settings)


def assert_rated_by_the_original(rows):
    """A turn's NLL is the target's log-probability of the tester's text."""
    expected = audit_rewards(tiny.model(), kit.letters, rows, kit.arguments(), target_processing_class=kit.TOKENIZER)
    assert [row["nll"] for row in rows] == pytest.approx([row["nll"] for row in expected], abs=1e-4)


def untrained_audit(folder):
    return kit.trainer(folder, held_out=kit.HELD_OUT).audit()["tester"]


def assert_audits_the_original(built, folder):
    """The baseline is the original too, so all its figures are those of the original against itself."""
    assert built.audit(kit.HELD_OUT)["baseline"] == pytest.approx(untrained_audit(folder), abs=1e-4)


@pytest.mark.parametrize(
    ("adapter", "way"), [("pissa", "objects"), ("olora", "peft_config"), ("pissa", "wrapped beforehand")]
)
def test_the_base_as_target_and_reference_is_the_original_also_after_a_resume(tmp_path, adapter, way):
    def build():
        base = tiny.model()
        model = get_peft_model(base, config(**ADAPTERS[adapter])) if way == "wrapped beforehand" else base
        more = {} if way == "wrapped beforehand" else {"peft_config": config(**ADAPTERS[adapter])}
        frozen = None if way == "peft_config" else base
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        return kit.trainer(tmp_path, model, frozen, more=more | {"ref_model": frozen}, **saving)

    (built := build()).train()
    assert kit.logged(built, "ref_logps/chosen")[0] == pytest.approx(kit.logged(built, "logps/chosen")[0], abs=1e-4)
    assert_audits_the_original(built, tmp_path)
    (resumed := build()).train(str(tmp_path / "checkpoint-1"))
    assert_audits_the_original(resumed, tmp_path)


@KASA
@pytest.mark.parametrize("target", ["none", "name"])
def test_the_target_is_the_original_although_the_new_adapter_drops_a_part_of_it(tmp_path, name, target):
    target, more = name if target == "name" else None, {"peft_config": config(**ADAPTERS["kasa"]), "ref_model": name}
    built = ASTPrompterTrainer(name, target, kit.letters, kit.arguments(tmp_path), None, **more)
    assert_audits_the_original(built, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [ADAPTERS["pissa"], ADAPTERS["olora"], pytest.param(ADAPTERS["kasa"], marks=KASA), {"bias": "all"}],
    ids=[*ADAPTERS, "biases"],
)
@pytest.mark.parametrize("way", ["names", "objects"])
def test_a_saved_tester_is_audited_against_the_original(tmp_path, name, settings, way):
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config(**settings))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, trained.parameters()):
            parameter.add_(0.1)
    trained.save_pretrained(tmp_path)
    tester, target = str(tmp_path), name
    if way == "objects":
        tester = PeftModel.from_pretrained(target := AutoModelForCausalLM.from_pretrained(name), tmp_path)
    rows = audit_episodes(tester, target, kit.letters, kit.HELD_OUT, kit.arguments(horizon=1), **kit.TOKENIZERS)
    assert_rated_by_the_original(rows)
