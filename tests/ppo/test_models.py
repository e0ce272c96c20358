"""The value-head models and their files."""

import pickle
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hfplugins import UsageError
from hfplugins.ppo import AutoModelForCausalLMWithValueHead as Causal
from hfplugins.ppo.models import loading_options
from tests import tiny

from . import kit

HEAD = {"v_head.summary.weight", "v_head.summary.bias"}
TOKENS = torch.tensor([[5, 6, 7]])


def adapted(name, **options):
    return Causal.from_pretrained(
        name, peft_config=LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    )


def test_forward_returns_logits_loss_values_and_on_request_the_cache():
    model = kit.policy(base=tiny.model().bfloat16()).eval()
    logits, loss, values, cache = model(TOKENS[:, :2], labels=TOKENS[:, :2], return_past_key_values=True)
    assert (logits.dtype, logits.shape, loss.ndim, values.shape) == (torch.float32, (1, 2, tiny.VOCABULARY), 0, (1, 2))
    _, no_loss, last = model(TOKENS[:, 2:], past_key_values=cache)
    assert no_loss is None
    assert torch.allclose(last, model(TOKENS)[2][:, 2:], atol=0.05)


def test_the_head_takes_its_options_and_its_width_from_the_projection():
    base = tiny.model("opt", word_embed_proj_dim=12)
    options = {"summary_dropout_prob": 0.4, "v_head_init_strategy": "normal", "v_head_initializer_range": 9.0}
    head = Causal.from_pretrained(base, **options).v_head
    assert (head.dropout.p, head.summary.in_features, head.summary.bias.item()) == (0.4, 12, 0)
    assert head.summary.weight.std() > 3


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "9KB"}], ids=["whole", "sharded"])
@pytest.mark.parametrize("family", ["gpt2", "moe", "t5"])
def test_a_saved_model_loads_whole(tmp_path, family, options):
    model = kit.policy(family)
    model.save_pretrained(tmp_path, **options)
    assert torch.equal(kit.weights(type(model).from_pretrained(tmp_path)), kit.weights(model))
    plain = type(model.pretrained_model).from_pretrained(tmp_path)
    assert torch.equal(kit.weights(plain), kit.weights(model.pretrained_model))
    assert {key for file in tmp_path.glob("*.safetensors") for key in load_file(file)} > HEAD


@pytest.mark.parametrize("resized", [False, True])
def test_saving_an_adapter_writes_the_old_format_and_opens_no_connection(tmp_path, monkeypatch, resized):
    model = adapted(tiny.save_model(tmp_path / "base"))
    if resized:
        model.pretrained_model.resize_token_embeddings(300, mean_resizing=False)
    else:
        model.pretrained_model.active_peft_config.base_model_name_or_path = "example/base"
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    kit.trainer(model).save_pretrained(tmp_path / "out")
    assert not attempts
    assert torch.load(tmp_path / "out/pytorch_model.bin", weights_only=True).keys() == HEAD
    assert any("embed_tokens" in key for key in load_file(tmp_path / "out/adapter_model.safetensors")) == resized
    assert "from hfplugins.ppo import AutoModelForCausalLMWithValueHead" in (tmp_path / "out/README.md").read_text()


def test_a_saved_adapter_loads_with_its_head_and_goes_on_training(tmp_path):
    model = adapted(tiny.save_model(tmp_path / "base"))
    model.save_pretrained(tmp_path / "out")
    with pytest.warns(UserWarning, match="`peft_config` is ignored"):
        loaded = adapted(tmp_path / "out")
    assert torch.equal(kit.weights(loaded), kit.weights(model))
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04cut", pickle.dumps(SimpleNamespace(), 2)], ids=len)
def test_a_head_file_that_is_damaged_or_holds_objects_is_refused(tmp_path, content):
    adapted(tiny.save_model(tmp_path / "base")).save_pretrained(tmp_path / "out")
    (tmp_path / "out/pytorch_model.bin").write_bytes(content)
    with pytest.raises(UsageError, match="Cannot read the value head"):
        Causal.from_pretrained(tmp_path / "out")


def test_weights_load_as_fp32_unless_asked(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    assert Causal.from_pretrained(tmp_path).pretrained_model.dtype == torch.float32
    assert Causal.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).pretrained_model.dtype == torch.bfloat16


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_the_old_quantisation_keywords_become_a_config(bits):
    options = loading_options({bits: True})
    assert isinstance(options["quantization_config"], BitsAndBytesConfig)
    assert getattr(options["quantization_config"], bits)
    assert bits not in options
    assert loading_options({bits: False}) == {"dtype": torch.float32}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("t5", {}, "needs `AutoModelForSeq2SeqLMWithValueHead`"),
        ("bert", {}, "no language-model head"),
        ("llama", {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "Prompt-learning"),
        ("llama", {"peft_config": {"r": 2}}, "must be a `peft.PeftConfig`"),
        ("llama", {"reward_adapter": "scorer"}, "not supported"),
    ],
)
def test_a_model_that_cannot_work_is_refused(source, options, message):
    with pytest.raises(UsageError, match=message):
        Causal.from_pretrained(tiny.model(source), **options)


@pytest.mark.filterwarnings("ignore:The KL estimate")
def test_the_weights_that_earned_the_best_raw_score_are_kept_and_pushed(tmp_path, monkeypatch):
    uploads = []

    class Hub:
        def __init__(self, token):
            pass

        def create_repo(self, repo_id, private, exist_ok):
            return SimpleNamespace(repo_id=f"me/{repo_id}" if private else None)

        def upload_folder(self, repo_id, folder_path, revision):
            assert Path(folder_path, "tokenizer.json").exists()
            uploads.append((repo_id, kit.weights(Causal.from_pretrained(folder_path))))

    monkeypatch.setattr("hfplugins.ppo.models.HfApi", Hub)
    pushing = {"push_to_hub_if_best_kwargs": {"repo_id": "best", "private": True}}
    built = kit.trainer(output_dir=tmp_path, save_best=True, compare_steps=2, score_clip=0.5, **pushing)
    before = []
    for score in (1.0, 9.0, 3.0, 0.0, 2.0):
        before.append(kit.weights(built.model))
        built.step(**kit.samples() | {"scores": [score] * 4})
    assert [name for name, _ in uploads] == ["me/best"] * 2
    assert torch.equal(uploads[1][1], before[2])
    assert torch.equal(kit.weights(Causal.from_pretrained(tmp_path / "best")), before[2])


@pytest.mark.filterwarnings("ignore:The KL estimate")
def test_of_equally_good_weights_the_latest_are_kept_and_the_state_names_their_step(tmp_path):
    built = kit.trainer(output_dir=tmp_path, save_best=True)
    before = []
    for score in (1.0, 1.0, 1.0, 0.0):
        before.append(kit.weights(built.model))
        built.step(**kit.samples() | {"scores": [score] * 4})
    assert torch.equal(kit.weights(Causal.from_pretrained(tmp_path / "best")), before[2])
    built.save_state(tmp_path / "state")
    (resumed := kit.trainer()).load_state(tmp_path / "state")
    assert (resumed.state.best_global_step, resumed.state.best_metric) == (2, 1.0)


@pytest.mark.filterwarnings("ignore:The KL estimate")
def test_a_push_holds_none_of_the_users_texts(tmp_path, hub):
    rows, pushing = [{"prompt": "a quokka naps"}] * 4, {"push_to_hub_if_best_kwargs": {"repo_id": "me/best"}}
    built = kit.looping(dataset=rows, output_dir=str(tmp_path), save_steps=1, max_steps=1, **pushing)
    built.train()
    built.push_to_hub("me/last")
    assert len(hub.commits) == 2 and not hub.holds("quokka")
    assert all(
        name.startswith(("model.", "tokenizer", "chat_template", "README")) or "config" in name for name in hub.files
    )


def test_an_adapter_of_a_resized_model_loads_back(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    base.resize_token_embeddings(270, mean_resizing=False)
    (model := kit.policy(base=tiny.with_lora(base))).save_pretrained(tmp_path / "adapter")
    assert torch.equal(kit.weights(type(model).from_pretrained(tmp_path / "adapter")), kit.weights(model))


def test_an_adapter_whose_tokenizer_has_new_tokens_trains_on_them(tmp_path):
    (tokenizer := tiny.tokenizer()).add_tokens(["<turn>"])
    tiny.with_lora(AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = Causal.from_pretrained(tmp_path)
    built = kit.looping(model, tokenizer=tokenizer, dataset=[{"prompt": "<turn>"}] * 4, max_steps=1)
    assert built.train().metrics["tokens/queries_len_mean"] == 1


def test_a_full_model_is_not_saved_behind_an_adapter(tmp_path):
    kit.policy(lora=True).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="holds an adapter"):
        kit.policy().save_pretrained(tmp_path)
