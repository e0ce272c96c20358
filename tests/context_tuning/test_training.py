"""Context Tuning equals in-context learning before training, and a plain loop after it."""

import copy

import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from hfplugins import AnchorCallback, LisaCallback, UsageError
from hfplugins.compat import CHECKPOINTING
from tests import tiny

from . import kit
from .kit import DEMOS, QUERIES, gap

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 40}
SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA3 = {"num_key_value_heads": 1, "layer_types": MIXED["layer_types"], "initializer_range": 0.1}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {}),
    "opt": ("opt", {}),
    "moe": ("moe", {}),
    "qwen": ("qwen", {}),
    "qwen_mixed": ("qwen", MIXED),
    "mistral": ("mistral", {"sliding_window": 40}),
    "gemma": ("gemma", {"sliding_window": 20}),
}


def build(name, attention="sdpa"):
    family, config = MODELS[name]
    model = tiny.model(family, dropout=0.3, **config)
    if (name, attention) == ("gemma", "sdpa"):  # Gemma 2 has eager attention only
        torch.manual_seed(0)
        sizes = {key: getattr(model.config, key) for key in [*SIZES, "intermediate_size", "head_dim", "sliding_window"]}
        config = AutoConfig.for_model("gemma3_text", **sizes, **GEMMA3)
        model = AutoModelForCausalLM.from_config(config)
    model.set_attn_implementation(attention)
    return model


def losses(built):
    return [line["loss"] for line in built.state.log_history if "loss" in line]


@pytest.mark.parametrize(("variant", "attention"), [("kv", "eager"), ("kv", "sdpa"), ("prompt", "sdpa")])
@pytest.mark.parametrize("name", MODELS)
def test_it_starts_as_icl_and_ends_as_a_plain_loop(name, attention, variant, tmp_path):
    built = kit.trainer(tmp_path, model := build(name, attention), variant=variant, token_dropout=0.2)
    icl = kit.plain_losses(model, kit.context_of(DEMOS) + kit.encode(" "), QUERIES[:3])
    assert gap(built.option_losses(QUERIES[:3]), icl) < 1e-5
    start = kit.weights(built)
    built.train()
    expected, expected_losses = kit.oracle(build(name, attention), DEMOS, built.args)
    assert gap(kit.weights(built), expected) < 3e-6 < 1e-4 < gap(start, expected)
    assert losses(built) == pytest.approx(expected_losses, abs=1e-4)
    assert (
        gap(built.option_losses(QUERIES[:3], baseline="icl"), icl) < 1e-5 < gap(built.option_losses(QUERIES[:3]), icl)
    )
    assert gap(built.option_losses(QUERIES[:3], baseline="zero_shot"), kit.plain_losses(model, [], QUERIES[:3])) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 7},
        {"per_device_train_batch_size": 64},
        {"leave_one_out": False},
        {"token_dropout": 0.0},
        {"max_grad_norm": 100},
        {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1},
    ],
    ids=str,
)
def test_any_micro_batch_size_and_either_mask_match_the_plain_loop(settings, tmp_path):
    built = kit.trainer(tmp_path, **settings)
    assert built.train().global_step == 3
    assert gap(kit.weights(built), kit.oracle(tiny.model(), DEMOS, built.args)[0]) < (
        1e-5 if "optim" in settings else 1e-6
    )


def test_no_steps_leave_icl(tmp_path):
    built = kit.trainer(tmp_path, num_train_epochs=0)
    built.train()
    assert built.option_losses(QUERIES) == built.option_losses(QUERIES, baseline="icl")


def test_it_learns_a_rule_that_icl_does_not_show(tmp_path):
    demos, model = kit.rows(12), tiny.model(initializer_range=0.3)
    built = kit.trainer(tmp_path, model, demos, optim="adamw_torch", learning_rate=0.1, num_train_epochs=30)
    built.train()
    assert built.evaluate()["eval_loss"] < built.evaluate(baseline="icl")["eval_loss"] - 1


def test_the_given_model_and_arguments_stay_as_they_were(tmp_path):
    model = tiny.model(lora=True, dropout=0.1).to(tiny.DEVICE).train()
    getattr(model, f"{CHECKPOINTING}_enable")()

    def state():
        modules = [
            (type(m), m.training, getattr(m, "gradient_checkpointing", None), set(vars(m))) for m in model.modules()
        ]
        return modules, [(n, p.requires_grad, p.grad, p.tolist()) for n, p in model.named_parameters()]

    before, args = state(), kit.arguments(tmp_path)
    built = kit.ContextTuningTrainer(model, args, DEMOS, processing_class=kit.TOKENIZER)
    built.train()
    built.save_model()
    assert (state(), args.gradient_accumulation_steps) == (before, 1)
    assert built.model.base_model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()


def test_a_lora_model_fresh_from_trl_tunes_as_its_merged_weights_do(tmp_path):
    rows, args = Dataset.from_list(tiny.text_rows(4)), tiny.arguments(tmp_path, SFTConfig, max_steps=1)
    earlier = SFTTrainer(tiny.model(lora=True), args, train_dataset=rows, processing_class=tiny.tokenizer())
    earlier.train()
    merged = tiny.model(lora=True)
    merged.load_state_dict(earlier.model.state_dict())
    built = kit.trainer(tmp_path, earlier.model)
    built.train()
    assert gap(kit.weights(built), kit.oracle(merged.merge_and_unload(), DEMOS, built.args)[0]) < 1e-5


@pytest.mark.parametrize("when", ["before", "after"])
def test_checkpointing_on_the_model_never_drops_the_prefix(when, tmp_path):
    model = tiny.model()
    if when == "before":
        getattr(model, f"{CHECKPOINTING}_enable")()
    built = kit.trainer(tmp_path, model)
    if when == "after":
        getattr(built.model, f"{CHECKPOINTING}_enable")()
    built.train()
    assert gap(kit.weights(built), kit.oracle(tiny.model(), DEMOS, built.args)[0]) < 1e-6


def test_the_cache_of_a_bf16_model_stays_fp32(tmp_path):
    built = kit.trainer(tmp_path, tiny.model().bfloat16())
    start = kit.weights(built)
    built.train()
    expected = kit.oracle(tiny.model(), DEMOS, built.args)[0] - kit.weights(kit.trainer(tmp_path))
    assert kit.weights(built).dtype == torch.float32
    assert (kit.weights(built) - start - expected).norm() < 0.1 * expected.norm()


def test_a_bos_comes_first_and_is_never_hidden(tmp_path):
    tokenizer = copy.deepcopy(kit.TOKENIZER)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", tiny.BOS)])
    built = kit.trainer(tmp_path, model := tiny.model(), tokenizer=tokenizer, token_dropout=0.99)
    before = [tiny.BOS, *kit.context_of(DEMOS), *kit.encode(" ")]
    assert gap(built.option_losses(QUERIES), kit.plain_losses(model, before, QUERIES)) < 1e-5
    assert gap(built.option_losses(QUERIES, baseline="zero_shot"), kit.plain_losses(model, [tiny.BOS], QUERIES)) < 1e-5
    assert all(built.task.context.mask(pair, 0, built.args)[0] for pair in range(len(DEMOS)))


@pytest.mark.parametrize("variant", ["kv", "prompt"])
def test_a_resumed_run_ends_where_the_unbroken_one_does(variant, tmp_path):
    settings = {"variant": variant, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
    whole = kit.trainer(tmp_path, **settings)
    whole.train()
    resumed = kit.trainer(tmp_path / "again", **settings)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert gap(kit.weights(resumed), kit.weights(whole)) == 0
    with pytest.raises(UsageError, match="other demonstrations"):
        kit.trainer(tmp_path / "other", demos=DEMOS[::-1], **settings).train(str(tmp_path / "checkpoint-1"))


def test_the_anchor_rolls_a_cache_back(tmp_path):
    anchor = AnchorCallback(metric="loss", greater_is_better=True, every=1, threshold=0)  # so learning is undone
    built = kit.trainer(tmp_path, callbacks=[anchor])
    start = kit.weights(built)
    with pytest.raises(UsageError, match="undid all 3 steps"):
        built.train()
    assert [line["anchor/rollbacks"] for line in built.state.log_history if "anchor/rollbacks" in line] == [1, 2, 3]
    assert gap(kit.weights(built), start) == 0


def test_a_loss_that_is_not_finite_is_an_error(tmp_path):
    built = kit.trainer(tmp_path)
    built.model.base_model.lm_head.register_forward_hook(
        lambda head, args, logits: logits * torch.nan if built.state.global_step == 1 else logits
    )
    with pytest.raises((UsageError, FloatingPointError), match="step 2"):
        built.train()


def test_a_plugin_that_brings_batches_is_refused(tmp_path):
    with pytest.raises(UsageError, match="cannot bring batches"):
        kit.trainer(tmp_path, callbacks=[LisaCallback(tiny.text_rows(4), alignment_steps=1, finetune_steps=1)]).train()


@pytest.mark.parametrize(
    "model_type, config",
    [
        ("bloom", {}),
        ("mamba", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 8, "initializer_range": 0.3}),
        ("llama4_text", {"intermediate_size": 8, "intermediate_size_mlp": 8, "num_key_value_heads": 1}),
    ],
)
def test_a_model_that_would_go_wrong_is_refused_by_name(model_type, config, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **config))
    with pytest.raises(UsageError, match=f"cannot use {type(model).__name__}"):
        kit.trainer(tmp_path, model)


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_only_causal_models_are_taken(family, tmp_path):
    with pytest.raises(UsageError, match="not a causal language model"):
        kit.trainer(tmp_path, tiny.model(family))
