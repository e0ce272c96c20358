import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from hfplugins import SafeLoraCallback, UsageError, safe_lora
from tests import tiny
from tests.training import trained, trainer, weights


def ups(model):
    return torch.cat([p.detach().flatten() for name, p in model.named_parameters() if "lora_B" in name]).cpu()


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("shard_size", ["10KB", "1GB"])
def test_a_folder_is_read_like_the_loaded_model(family, shard_size, tmp_path):
    base, models = tiny.model(family, seed=7), [tiny.model(family, lora=True) for _ in range(2)]
    base.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert safe_lora(models[0], tmp_path, num_layers=4) == safe_lora(models[1], base, num_layers=4)
    assert torch.equal(*map(ups, models)) and not torch.equal(ups(models[0]), ups(tiny.model(family, lora=True)))


def test_ten_layers_by_default_or_those_under_a_threshold():
    base = tiny.model(seed=7)
    every = safe_lora(tiny.model(lora=True), base, threshold=1)
    assert len(every) == 14 and list(every.values()) == sorted(every.values())
    assert list(safe_lora(tiny.model(lora=True), base)) == list(every)[:10]
    assert list(safe_lora(tiny.model(lora=True), base, threshold=list(every.values())[3])) == list(every)[:3]


def test_layers_that_alignment_left_alone_are_left_alone():
    base, model = tiny.model(), tiny.model(lora=True)
    base.model.layers[0].mlp.up_proj.weight.data += 0.1
    assert list(safe_lora(model, base)) == ["model.layers.0.mlp.up_proj"]
    assert ups(model).isfinite().all()


def test_a_quantised_model_needs_the_aligned_weights_apart():
    model, expected = tiny.model(lora=True), safe_lora(tiny.model(lora=True), tiny.model(seed=7))
    for layer in (module.base_layer for module in model.modules() if hasattr(module, "base_layer")):
        layer.weight = torch.nn.Parameter(torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8), False)
    with pytest.raises(UsageError, match="Pass `aligned_model`"):
        safe_lora(model, tiny.model(seed=7))
    assert safe_lora(model, tiny.model(seed=7), aligned_model=tiny.model()) == expected


def test_the_callback_projects_the_best_checkpoint_and_leaves_it_on_disk_as_it_was(tmp_path):
    folder = tiny.save_model(tmp_path / "aligned")
    model = tiny.with_lora(AutoModelForCausalLM.from_pretrained(folder))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "eval_dataset": tiny.token_rows(16)}
    built = trainer(tmp_path, SafeLoraCallback(tiny.model(seed=7)), model=model, **best)
    built.train()
    assert built.state.best_global_step == 1
    saved = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert not torch.equal(ups(saved), ups(model))
    safe_lora(saved, tiny.model(seed=7))
    assert torch.equal(ups(saved), ups(model))


@pytest.mark.parametrize(
    ("model", "base", "message"),
    [
        (tiny.model, tiny.model, "the model has none"),
        (lambda: tiny.model(lora=True), tiny.model, "same weights"),
        (lambda: tiny.model(lora=True).bfloat16(), tiny.model, "same weights"),
        (lambda: tiny.model(lora=True), lambda: tiny.model("gpt2"), "has no weight"),
        (lambda: tiny.model(lora=True), lambda: tiny.model(intermediate_size=9), "has the shape"),
        (lambda: tiny.model(lora=True), lambda: "./nowhere/at/all", "cannot be read"),
        (lambda: tiny.with_lora(tiny.model(), use_dora=True), tiny.model, "DoRA"),
        (lambda: tiny.with_lora(tiny.model(), init_lora_weights="pissa"), tiny.model, "changing the weight under"),
        (lambda: tiny.with_lora(tiny.model(), init_lora_weights="OLoRA"), tiny.model, "changing the weight under"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(model, base, message, tmp_path):
    built = trainer(tmp_path, SafeLoraCallback(base()), model=model())
    before = weights(built)
    with pytest.raises(UsageError, match=message):
        trained(built)
    assert torch.equal(weights(built), before)


@pytest.mark.parametrize("options", [{"num_layers": 2, "threshold": 0.5}, {"threshold": 50}, {"num_layers": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        SafeLoraCallback("name", **options)


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_only_the_projected_adapter_reaches_the_hub(tmp_path, hub, strategy):
    pushing = {"push_to_hub": True, "hub_always_push": True, "save_strategy": "steps", "save_steps": 1}
    model = tiny.model(lora=True)
    trainer(tmp_path, SafeLoraCallback(tiny.model(seed=7)), model=model, hub_strategy=strategy, **pushing).train()
    pushed = [load(data) for commit in hub.commits for name, data in commit.items() if "adapter_model" in name]
    final = {name.replace(".default", ""): p.cpu() for name, p in model.named_parameters() if p.requires_grad}
    assert pushed and all(torch.equal(adapter[name], final[name]) for adapter in pushed for name in final)
