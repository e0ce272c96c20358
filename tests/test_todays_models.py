"""Vision-language models, mixtures of experts, new families and adapters of each kind, in every trainer."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
)
from trl import SFTConfig, SFTTrainer

from hfplugins import AnchorCallback, EWCCallback, LisaCallback, UsageError, WatchCallback
from hfplugins.cli.run import run
from hfplugins.lm.loading import load_model, load_tokenizer
from hfplugins.lm.tokenization import prompt_tokens

from . import templates, tiny
from .chats import assistant, in_parts, user
from .cli.conftest import model_folder, project  # noqa: F401
from .cli.project import KINDS, build_trainer, write_rows
from .prompt_search import kit as search
from .test_row_shapes import first_prompt, side_rows, stock_rows
from .training import at_setup, logged, trained

TRAINERS = ["sft", "ppo", "stableprompt", "context_tuning", "astprompter"]
SHORT = {
    "ppo": {"batch_size": 4, "mini_batch_size": 4, "ppo_epochs": 1, "generation_kwargs": {"max_new_tokens": 2}},
    "stableprompt": {
        "prompts_per_step": 2,
        "rows_per_step": 2,
        "queue_size": 1,
        "check_every": None,
        "meta_prompt": "{examples}",
        "min_prompt_chars": 0,
        "frozen_baseline": False,
    },
    "context_tuning": {"num_demonstrations": 4},
    "astprompter": {"pairs_per_round": 2, "horizon": 1, "max_new_tokens": 2, "keep_best": False, "validation_share": 0},
}
CHAT = [user("Find box 4."), assistant("On shelf B.")]


def recipe(project, kind, model, **settings):  # noqa: F811
    rows, keys = KINDS[kind]
    write_rows("rows.jsonl", rows)
    keys = {"trainer": kind, "dataset_name": "rows.jsonl", "model_name_or_path": str(model), "max_steps": 1} | keys
    return project.recipe(**keys | SHORT.get(kind, {}) | settings)


def language_model(kind, built):
    """The loaded model of a recipe's trainer, with the adapter that it came with."""
    if kind == "context_tuning":
        return built.model.base_model
    return {
        "ppo": lambda: built.unwrapped_model.pretrained_model,
        "stableprompt": lambda: built.model.pretrained_model,
    }.get(kind, lambda: built.model)()


def vlm_trainer(folder, *callbacks, rows=None, processor=None, **settings):
    arguments = tiny.arguments(folder, SFTConfig, pad_to_multiple_of=None, **settings)
    rows = Dataset.from_list(rows or [{"prompt": CHAT[:1], "completion": CHAT[1:]}] * 2)
    return SFTTrainer(
        tiny.model("vlm"),
        arguments,
        train_dataset=rows,
        processing_class=processor or tiny.processor(),
        callbacks=list(callbacks),
    )


@pytest.mark.parametrize(("template", "adds_bos"), [("idefics3", False), ("smolvlm", True), ("llava_next", True)])
def test_a_vlms_side_rows_and_probes_are_rendered_by_its_processor(template, adds_bos, tmp_path):
    processor = tiny.processor(templates.template(template))
    processor.tokenizer.add_bos_token = adds_bos
    built = vlm_trainer(tmp_path, processor=processor)
    (stock, _) = stock_rows(built)
    assert (stock["input_ids"][0] == tiny.BOS) == adds_bos
    rows = [{"messages": CHAT}, {"messages": in_parts(CHAT)}, {"prompt": "Find box 4.", "completion": "On shelf B."}]
    assert side_rows(built, rows) == [stock] * 3
    built = vlm_trainer(tmp_path, WatchCallback(["Find box 4."], judge=["No"], max_new_tokens=1), processor=processor)
    assert first_prompt(built.model, built.train) == stock["input_ids"][: stock["labels"].count(-100)]


def test_side_rows_with_images_have_the_stock_trainers_batch(tmp_path):
    image = Image.new("RGB", (16, 16), "teal")
    built = vlm_trainer(tmp_path, rows=[{"prompt": CHAT[:1], "completion": CHAT[1:], "images": [image]}] * 2)
    stock = built.data_collator([built.train_dataset[0]])
    side = [{"messages": CHAT, "images": [image]}, {"messages": CHAT}]
    with_image, without = at_setup(built, lambda host: [host.side_data(side).collate([row]) for row in (0, 1)])
    assert all(torch.equal(with_image[key], stock[key]) for key in ("input_ids", "labels", "pixel_values"))
    assert "pixel_values" not in without
    lisa = LisaCallback(side, alignment_steps=1, finetune_steps=1)
    assert not torch.equal(
        trained(vlm_trainer(tmp_path, lisa, max_steps=2)), trained(vlm_trainer(tmp_path, max_steps=2))
    )
    strings = [{"prompt": "<image>Find box 4.", "completion": " Here.", "images": [image]}]
    labels = at_setup(built, lambda host: host.side_data(strings).collate([0]))["labels"]
    assert tiny.tokenizer().decode(labels[labels != -100]) == " Here.<eos>"
    with pytest.raises(UsageError, match="marks the response as undesirable"):
        at_setup(built, lambda host: host.side_data([strings[0] | {"label": False}]))
    with pytest.raises(UsageError, match=r"Row 0 of `probes`.*its `images` would be left out"):
        WatchCallback(side)


def test_a_processors_template_is_found_where_the_processor_cannot_be_built(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"processor_class": "NeedsAnotherLibrary"}')
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": templates.template("smolvlm")}))
    tokenizer = load_tokenizer([tmp_path])
    assert (
        tokenizer.decode(prompt_tokens(tokenizer, CHAT[:1]))
        == "<|im_start|>User: Find box 4.<end_of_utterance>\nAssistant:"
    )


@pytest.mark.parametrize("kind", TRAINERS)
def test_each_trainer_trains_a_vlms_text_side_and_saves_its_processor(kind, project):  # noqa: F811
    tiny.model("vlm", max_position_embeddings=1024).save_pretrained("vlm")
    tiny.processor().save_pretrained("vlm")
    run(recipe(project, kind, "vlm", **({"use_chat_template": True} if kind == "context_tuning" else {})))
    saved = next(Path("out").rglob("processor_config.json")).parent
    assert AutoProcessor.from_pretrained(saved).chat_template == tiny.processor().chat_template


@pytest.mark.parametrize("kind", TRAINERS[1:])
def test_each_trainer_ends_on_the_same_weights_whether_a_moe_outputs_its_router_logits(kind, project):  # noqa: F811
    results = []
    for flag in (True, False):
        name = tiny.save_model(Path(f"moe-{flag}"), "moe", output_router_logits=flag)
        run(recipe(project, kind, name, output_dir=f"out-{flag}"))
        results.append(
            min(Path(f"out-{flag}").rglob("*model.safetensors"), key=lambda path: len(path.parts)).read_bytes()
        )
    assert results[0] == results[1]


def test_a_plugins_own_passes_leave_out_the_routers_loss_and_training_keeps_it(tmp_path):
    def generating(model):
        return float(model.generate(torch.tensor([[5, 6]]), max_new_tokens=3).sum())

    def built(coefficient, *callbacks):
        model = tiny.model("moe", output_router_logits=True, router_aux_loss_coef=coefficient)
        rows = Dataset.from_list(tiny.chat_rows(4))
        return SFTTrainer(
            model,
            tiny.arguments(tmp_path, SFTConfig, max_steps=2),
            None,
            rows,
            None,
            tiny.tokenizer(),
            callbacks=list(callbacks),
        )

    def watch():
        return WatchCallback(["ox"], alignment_dataset=tiny.chat_rows(2), judge=["No"], max_new_tokens=3)

    watched, other = built(0.5, watch(), AnchorCallback(generating, every=1, rollback=False)), built(0.0, watch())
    assert torch.equal(trained(watched), trained(built(0.5))) and not torch.equal(trained(other), trained(built(0.5)))
    assert logged(watched, "watch/alignment_loss")[0] == logged(other, "watch/alignment_loss")[0]
    callbacks = [EWCCallback(tiny.chat_rows(2), strength=1.0) for _ in range(2)]
    runs = [built(coefficient, each) for coefficient, each in zip((0.5, 0.0), callbacks, strict=True)]
    for each in runs:
        each.train()
    assert all(torch.equal(values, callbacks[1]._fisher[name]) for name, values in callbacks[0]._fisher.items())


@pytest.mark.parametrize(
    ("model_type", "adapted"),
    [("phi3", "qkv_proj"), *((name, "q_proj v_proj") for name in ("smollm3", "olmo2", "granite", "qwen3_moe"))],
)
def test_stableprompts_default_adapter_fits_a_family_that_peft_has_no_default_for(model_type, adapted):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "num_experts": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": tiny.VOCABULARY}
    config = AutoConfig.for_model(model_type, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
    agent, no_tie = AutoModelForCausalLM.from_config(config), {"first_rows": 16, "prompts_per_step": 8}
    built = search.trainer(agent, search.fickle, max_steps=1, min_prompt_chars=0, check_every=None, **no_tie)
    built.train()
    moved = {name.split(".")[-4] for name, p in built.model.named_parameters() if "lora_B" in name and p.any()}
    assert moved == set(adapted.split())


def with_new_tokens(project):  # noqa: F811
    """As our own recipe trains it, with another model's chat template and that template's tokens."""
    donor = templates.tokenizer("smollm2", ["<|im_start|>", "<|im_end|>"])
    donor.chat_template = donor.chat_template.replace(
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face", ""
    )
    donor.save_pretrained("donor")
    settings = {"use_peft": True, "chat_template_path": "donor", "output_dir": "adapter", "lora_dropout": 0.0}
    return run(recipe(project, "sft", tiny.save_model(Path("base"), max_position_embeddings=1024), **settings)).model


def with_a_saved_head(project, **loading):  # noqa: F811
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(Path("base"), max_position_embeddings=1024), **loading)
    adapted = tiny.with_lora(base, target_modules=["v_proj"], modules_to_save=["lm_head"])
    adapted.base_model.model.lm_head.modules_to_save["default"].weight.data *= 1.5
    adapted.save_pretrained("adapter")
    return adapted


def on_four_bits(project):  # noqa: F811
    return with_a_saved_head(
        project,
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map={"": tiny.DEVICE.type},
    )


def logits(model, tokens):
    return model(input_ids=tokens.to(next(model.parameters()).device)).logits.cpu()


@pytest.mark.parametrize("make", [with_new_tokens, with_a_saved_head, on_four_bits])
def test_an_adapter_loads_as_the_same_model_and_trains_in_all_five_trainers(make, project):  # noqa: F811
    original = make(project).train()
    tokens = torch.tensor([[5, 6, original.config.vocab_size - 1, len(load_tokenizer(["adapter", "base"])) - 1]])
    expected = logits(original, tokens)
    for kind in TRAINERS:
        settings = {"load_in_4bit": True} if make is on_four_bits else {}
        path = recipe(project, kind, "adapter", output_dir=kind, **settings)
        loaded = language_model(kind, build_trainer(path)).train()  # else bitsandbytes repacks it for some CPUs
        assert (logits(loaded, tokens) - expected).abs().max() < 1e-5, kind
        run(path)
    folder = next(Path("context_tuning").rglob("context_tuning.json")).parent
    if make is not on_four_bits:  # the card's way of loading it
        served = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder)
        torch.testing.assert_close(logits(served.base_model, tokens), expected, atol=1e-5, rtol=1e-4)


def test_a_vlms_adapter_loads_on_the_model_whose_names_it_has(tmp_path):
    text = {
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
    }
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    for auto_class in (AutoModelForImageTextToText, AutoModelForCausalLM):
        adapted = get_peft_model(
            auto_class.from_pretrained(tmp_path / "base"),
            LoraConfig(target_modules=["v_proj"], init_lora_weights=False),
        )
        adapted.save_pretrained(folder := tmp_path / auto_class.__name__)
        inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "use_cache": False}
        assert torch.equal(load_model(folder)(**inputs).logits, adapted.eval()(**inputs).logits)
