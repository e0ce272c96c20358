import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import get_linear_schedule_with_warmup

from hfplugins import UsageError
from hfplugins.ppo import AutoModelForCausalLMWithValueHead, LengthSampler
from tests import tiny

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def build(lora=False, rate=3e-3, **settings):
    model = kit.policy(lora=lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    schedule = get_linear_schedule_with_warmup(optimizer, 1, 10)
    defaults = {"use_score_scaling": True, "use_score_norm": True, "data_collator": lambda rows: rows}
    return kit.looping(model, optimizer=optimizer, lr_scheduler=schedule, **defaults | settings)


def history(built):
    return [{k: v for k, v in entry.items() if not k.startswith("time/")} for entry in built.state.log_history]


def retemplated():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "<bos>" + tokenizer.chat_template
    return tokenizer


def own_loop(built, until):
    while built.state.global_step < until:
        for rows in built.dataloader:
            queries = [torch.tensor(built.tokenizer.encode(row["prompt"])) for row in rows]
            responses = built.generate(queries, LengthSampler(2, 6), return_prompt=False, do_sample=True)
            built.step(queries, responses, kit.odd_share(responses))
            if built.state.global_step == until:
                break
    return kit.weights(built.model)


@pytest.mark.parametrize(
    ("stop", "settings"),
    [(2, {}), (4, {"lora": True}), (5, {"lora": True, "reference": "initial"})],
    ids=["mid_epoch", "epoch_end", "second_epoch"],
)
def test_a_loop_of_ones_own_resumes_bit_for_bit(tmp_path, stop, settings):
    unbroken = own_loop(build(**settings), 7)
    own_loop(first := build(**settings), stop)
    first.save_state(tmp_path)
    second = build(**settings)
    second.load_state(tmp_path)
    assert torch.equal(own_loop(second, 7), unbroken)


@pytest.mark.parametrize("step", [2, 4, 6])
def test_train_resumes_bit_for_bit(tmp_path, step):
    (unbroken := build(output_dir=tmp_path, save_steps=2)).train()
    (resumed := build()).train(tmp_path / f"checkpoint-{step}")
    assert torch.equal(kit.weights(resumed.model), kit.weights(unbroken.model))
    assert history(resumed) == history(unbroken)


def test_a_reference_is_saved_only_if_it_has_moved(tmp_path):
    def saves_reference(built, name):
        built.save_state(tmp_path / name)
        manifest = json.loads((tmp_path / name / "hfplugins/manifest.json").read_text())
        return "reference" in manifest["plugins"]["ppo"]["tensors"]

    own_loop(first := build(), 2)
    assert not saves_reference(first, "still")
    first.ref_model.load_state_dict(first.model.state_dict())
    own_loop(first, 3)
    assert saves_reference(first, "moved")
    (second := build()).load_state(tmp_path / "moved")
    assert torch.equal(kit.weights(second.ref_model), kit.weights(first.ref_model))
    assert saves_reference(second, "again")


def test_a_checkpoint_loads_as_a_model_but_is_not_taken_for_the_reference(tmp_path):
    (first := kit.looping(max_steps=2)).train()
    first.save_state(tmp_path)
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path)
    assert torch.equal(kit.weights(model), kit.weights(first.model))
    with pytest.raises(UsageError, match="the model that the run started with"):
        kit.looping(model).load_state(tmp_path)


def test_an_unfinished_save_is_passed_over_and_old_checkpoints_rotate(tmp_path):
    settings = {"output_dir": tmp_path, "save_steps": 2, "save_total_limit": 2}
    (unbroken := build(**settings)).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-4", "checkpoint-6", "trainer_state.json"]
    (tmp_path / "checkpoint-6/hfplugins/manifest.json").unlink()
    with pytest.raises(UsageError, match=r"last complete checkpoint is .*checkpoint-4"):
        build(**settings).train(tmp_path / "checkpoint-6")
    with pytest.raises(UsageError, match="would overwrite"):
        build(**settings).train()
    (resumed := build(**settings)).train(resume_from_checkpoint=True)
    assert torch.equal(kit.weights(resumed.model), kit.weights(unbroken.model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": True}, "the number of trainable weights was"),
        ({"batch_size": 2}, "`batch_size` was 4, and is now 2"),
        ({"dataset": kit.PROMPTS[:9]}, "the number of rows was 18"),
        ({"dataset": [*kit.PROMPTS[:-1], kit.PROMPTS[-1] | {"prompt": "new"}]}, "other rows in its `dataset`"),
        ({"dataset": Dataset.from_list([row | {"number": 0} for row in kit.PROMPTS])}, "other rows in its `dataset`"),
        ({"dataset": kit.PROMPTS[::-1]}, "other rows in its `dataset`"),
        ({"tokenizer": retemplated()}, "another chat template"),
        ({"ref_model": kit.policy(seed=1)}, "the reference is not the one"),
    ],
)
def test_resuming_into_another_set_up_is_refused_and_changes_nothing(tmp_path, settings, message):
    own_loop(first := build(), 1)
    first.save_state(tmp_path)
    second = build(**settings)
    before = kit.weights(second.model)
    with pytest.raises(UsageError, match=message):
        second.load_state(tmp_path)
    assert torch.equal(kit.weights(second.model), before)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "trainer_state.json", "hfplugins/state.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_a_damaged_file_is_reported(tmp_path, name, damage):
    own_loop(first := build(), 1)
    first.save_state(tmp_path)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:100]) if damage == "cut" else path.unlink()
    with pytest.raises(UsageError, match="Cannot resume"):
        build().load_state(tmp_path)


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "hfplugins/state.safetensors"])
@pytest.mark.parametrize("saves", [1, 2])
def test_a_file_that_is_zeroed_in_the_middle_is_named(tmp_path, name, saves):
    built = build()
    for step in range(saves):
        own_loop(built, step + 1)
        built.save_state(tmp_path)
    content = bytearray((tmp_path / name).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        build().load_state(tmp_path)


@pytest.mark.parametrize("reference", ["copy", "base", "initial"])
def test_a_script_that_does_not_seed_its_value_head_or_adapter_resumes(tmp_path, reference):
    def launch(seed):
        torch.manual_seed(seed)
        adapter = {} if reference == "copy" else {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
        model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model(), **adapter)
        return kit.trainer(model, reference=reference.replace("copy", "base"))

    kit.stepped(first := launch(0), 1)
    first.save_state(tmp_path)
    expected = kit.stepped(first)
    (second := launch(1)).load_state(tmp_path)
    assert torch.equal(kit.stepped(second), expected)


@pytest.mark.parametrize("reference", ["base", "initial"])
def test_an_adapter_does_not_resume_on_another_base_model(tmp_path, reference):
    kit.trainer(kit.policy(lora=True), reference=reference).save_state(tmp_path)
    with pytest.raises(UsageError, match="the model that the run started with"):
        kit.trainer(kit.policy(lora=True, seed=5), reference=reference).load_state(tmp_path)


def test_a_changed_learning_rate_applies_on_resume_or_is_refused_beside_a_schedule(tmp_path):
    kit.stepped(first := kit.trainer(learning_rate=1e-2), 1)
    first.save_state(tmp_path / "constant")
    (second := kit.trainer(learning_rate=1e-6)).load_state(tmp_path / "constant")
    assert 0 < (kit.stepped(second, 1) - kit.weights(first.model)).abs().max() < 1e-5
    build().save_state(tmp_path / "scheduled")
    with pytest.raises(UsageError, match="its schedule began at"):
        build(rate=1e-6).load_state(tmp_path / "scheduled")


def test_a_new_run_does_not_replace_an_earlier_runs_best_model(tmp_path):
    kit.looping(output_dir=str(tmp_path), save_best=True).train()
    best = (tmp_path / "best/model.safetensors").read_bytes()
    with pytest.raises(UsageError, match="an earlier run's"):
        kit.looping(output_dir=str(tmp_path), save_best=True).train()
    assert (tmp_path / "best/model.safetensors").read_bytes() == best


def test_the_same_rows_resume_in_any_container(tmp_path):
    rows = [row | {"input_ids": torch.tensor([5, 6])} for row in kit.PROMPTS]
    own_loop(first := build(dataset=rows), 1)
    first.save_state(tmp_path)
    (second := build(dataset=Dataset.from_list(rows).with_format("torch"))).load_state(tmp_path)
    assert second.state.global_step == 1


@pytest.mark.parametrize(
    ("owner", "name", "step"), [(torch, "save", 1), (Path, "replace", 2)], ids=["writing", "moving"]
)
def test_an_interrupted_save_leaves_the_earlier_state_or_the_new_one(tmp_path, monkeypatch, owner, name, step):
    built, states = build(), {}
    states[1] = kit.stepped(built, 1)
    built.save_state(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    states[2], original = kit.stepped(built, 1), getattr(owner, name)

    def interrupted(first, path, *args, **kwargs):
        if Path(path).name == "optimizer.pt":
            raise KeyboardInterrupt
        return original(first, path, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        built.save_state(tmp_path)
    (resumed := build()).load_state(tmp_path)
    assert torch.equal(kit.weights(resumed.model), states[step])
    assert resumed.state.global_step == step
    end = kit.stepped(resumed)
    resumed.save_state(tmp_path)
    assert torch.equal(kit.weights(AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path)), end)
    assert (tmp_path / "notes.txt").read_text() == "mine"
