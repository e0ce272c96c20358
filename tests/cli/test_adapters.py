import pytest
import torch
from peft import get_peft_model_state_dict

from hfplugins.cli.run import run
from tests.cli.project import LISA, STOP, build_trainer, crash, distance, weights


@pytest.fixture
def aligned(project):
    lora = {"use_peft": True, "lora_r": 2, "lora_target_modules": ["q_proj", "v_proj"]}
    run(project.recipe(plugins=[{"name": "vaccine"}], output_dir="aligned", **lora))
    return "aligned"


@pytest.mark.parametrize("keys", [{}, {"use_peft": True, "lora_r": 2, "lora_target_modules": ["v_proj", "q_proj"]}])
def test_an_earlier_adapter_goes_on_training(project, aligned, keys):
    recipe = project.recipe(model_name_or_path=aligned, plugins=[LISA], **keys)
    model = build_trainer(recipe).model
    torch.testing.assert_close(get_peft_model_state_dict(model.cpu()), weights(aligned), rtol=0, atol=0)
    assert sum(p.requires_grad for p in model.parameters()) == len(weights(aligned))
    run(recipe)
    assert distance("out", aligned) > 1e-3


def test_dpo_takes_the_earlier_adapter_as_its_reference(project, aligned):
    run(project.recipe(model_name_or_path=aligned, trainer="dpo", dataset_name="pairs.jsonl"))
    assert distance("out/ref", aligned) == 0 < distance("out", aligned)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"use_peft": False}, "`use_peft` is false, but aligned is an adapter"),
        ({"use_peft": True, "lora_r": 8}, "`lora_r` is 8, but the adapter in aligned"),
        ({"lora_target_modules": ["o_proj"]}, "has ['q_proj', 'v_proj']"),
    ],
)
def test_keys_that_describe_another_adapter_are_refused(project, aligned, keys, said):
    project.recipe(model_name_or_path=aligned, **keys)
    assert said in project.error()


@pytest.mark.parametrize("targets", ["all-linear", None, ".*q_proj"])
def test_an_adapter_goes_on_under_the_keys_that_made_it(project, targets):
    recipe = project.recipe(use_peft=True, lora_target_modules=targets)
    run(recipe)
    run(recipe, ["--model_name_or_path", "out", "--output_dir", "next"])
    assert distance("next", "out") > 1e-3


def test_dpo_from_an_adapter_resumes_with_the_same_reference(project, aligned):
    keys = {"trainer": "dpo", "dataset_name": "pairs.jsonl", "save_steps": 2, "plugins": [STOP]}
    recipe = project.recipe(model_name_or_path=aligned, **keys)
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 3)
    run(recipe)
    assert distance("out", "unbroken") == 0
