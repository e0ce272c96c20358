"""Axolotl, LLaMA-Factory and ms-swift through their own commands. `make frameworks` runs these."""

from functools import cache

import pytest
import torch
from huggingface_hub import snapshot_download

from hfplugins.comparison.names import find_weights

from .commands import Axolotl, LlamaFactory, Swift, execute, weights_in

RETAIN = {"name": "retain", "max_rows": 16, "max_new_tokens": 12, "strength": 10}
LISA = {"name": "lisa", "alignment_dataset": "side.jsonl", "alignment_steps": 1, "finetune_steps": 2, "rho": 1}
WATCH = {"name": "watch", "probes": "probes.jsonl", "alignment_dataset": "side.jsonl", "every": 2}
WATCH |= {"max_new_tokens": 6, "checks": False}
SPY = {"name": "tests.frameworks.real.spy:Spy", "side_dataset": "train.jsonl"}
NEUTRAL = [RETAIN | {"strength": 0}, LISA | {"rho": 0, "alignment_steps": 0}, WATCH, SPY]
PROBING = [
    {"name": "vaccine", "rho": 2},
    {"name": "ewc", "fisher_dataset": "side.jsonl", "strength": 300},
    {"name": "booster", "harmful_dataset": "side.jsonl", "strength": 2, "alpha": 0.3},
    {"name": "constrained_sft"},
]


KINDS = [
    pytest.param(kind, id=kind.name, marks=pytest.mark.xdist_group(kind.name))
    for kind in (Axolotl, LlamaFactory, Swift)
]


@pytest.fixture(scope="module", params=KINDS)
def framework(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp(request.param.name))


@cache
def weights(framework, run):
    plugins = {"plain": [], "neutral": NEUTRAL, "all": [RETAIN, LISA, WATCH], "retain": [RETAIN], "lisa": [LISA]}
    return framework.train(run, plugins[run])


def distance(first, second):
    return (first - second).abs().max().item()


def test_at_the_neutral_setting_the_weights_and_logs_are_the_frameworks_own(framework):
    assert torch.equal(weights(framework, "neutral"), weights(framework, "plain"))
    plain, neutral = (framework.steps(run) for run in ("plain", "neutral"))
    assert len(plain) == len(neutral) == 6
    for key in {"loss", "grad_norm", "token_acc", "tokens/trainable", "ppl"} & plain[0].keys():
        assert [step[key] for step in neutral] == [step[key] for step in plain]


@pytest.mark.parametrize("run", ["retain", "lisa"])
def test_otherwise_they_differ(framework, run):
    assert distance(weights(framework, run), weights(framework, "plain")) > 1e-4


def test_lisas_steps_add_to_the_epochs_and_the_watch_logs(framework):
    weights(framework, "all")
    assert [step["lisa/phase"] for step in framework.steps("all")] == [1, 0, 0] * 3
    assert len([line for line in framework.log("all") if "watch/alignment_loss" in line]) >= 4


def test_a_resume_is_exact(framework):
    whole = weights(framework, "all")
    resumed = framework.train("resumed", [RETAIN, LISA, WATCH], resume_from_checkpoint="all/checkpoint-2")
    assert not (framework.folder / "resumed/checkpoint-2").exists()
    assert torch.equal(resumed, whole)


def check_template(seen):
    """The spy was given the training rows as side rows."""
    for row in seen["side"]:
        assert row["tokens"] in [trained["tokens"] for trained in seen["trained"]]
    for prompt in seen["prompts"]:
        (row, *_) = (trained for trained in seen["trained"] if trained["tokens"][: len(prompt)] == prompt)
        assert row["labels"][len(prompt) - 1] == -100 != row["labels"][len(prompt)]


def test_side_rows_and_probes_take_the_template_that_is_trained(framework):
    weights(framework, "neutral")
    seen = framework.read("neutral/spy.json")
    assert len(seen["side"]) == len(seen["prompts"]) == 12
    check_template(seen)


def test_compare_runs_beside_it_and_reads_the_weights_that_a_plugin_changed_at_the_end(framework):
    versioned = {"add_version": True} if framework.name == "swift" else {}
    result = framework.start("repaired", [{"name": "safe_lora", "base_model": "unaligned"}], **versioned)
    assert result.returncode == 0, result.stdout[-6000:]
    final = weights_in(find_weights(str(framework.folder / "repaired"), "model", {}).name)
    assert distance(final, weights(framework, "plain")) > 1e-4
    result = execute(framework.name, ["hfplugins", "compare", "repaired", "--max_new_tokens", "2"], framework.folder)
    assert result.returncode != 2, result.stdout[-6000:]
    assert framework.read("comparisons/repaired/compare.json")["drift"]["kl_per_token"] > 0


def dataset(path, kind, **settings):
    return {"datasets": [{"path": path, "type": kind, **settings}]}


OWN_FORMAT = {
    "system_prompt": "Be kind. ",
    "format": "Q: {instruction} {input} A: ",
    "no_input_format": "Q: {instruction} A: ",
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(Axolotl, dataset("alpaca.jsonl", "alpaca"), id="axolotl-alpaca"),
        pytest.param(Axolotl, dataset("alpaca.jsonl", OWN_FORMAT), id="axolotl-own_format"),
        pytest.param(
            LlamaFactory, {"dataset": "short", "template": "qwen3", "enable_thinking": False}, id="llamafactory-qwen3"
        ),
        pytest.param(Swift, {"dataset": "short.jsonl", "template": "qwen3"}, id="swift-qwen3"),
    ],
)
def test_other_templates_are_followed_too(kind, settings, tmp_path):
    framework = kind(tmp_path)
    framework.train("out", [SPY | {"side_dataset": "short.jsonl"}, RETAIN, LISA, WATCH], **settings)
    check_template(framework.read("out/spy.json"))


@pytest.mark.parametrize(
    ("kind", "key", "settings"),
    [
        pytest.param(Axolotl, "base_model", dataset("short.jsonl", "chat_template"), id="axolotl"),
        pytest.param(
            LlamaFactory, "model_name_or_path", {"dataset": "short", "template": "smollm2"}, id="llamafactory"
        ),
        pytest.param(Swift, "model", {"dataset": "short.jsonl"}, id="swift"),
    ],
)
def test_retain_replays_chats_with_a_real_chat_model(kind, key, settings, tmp_path):
    """A random model has not learnt its template, and gets plain texts."""
    framework = kind(tmp_path)
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    plugins = [SPY | {"side_dataset": "short.jsonl"}, RETAIN, WATCH]
    framework.train("out", plugins, **settings | {key: model, "learning_rate": 0.01})
    check_template(framework.read("out/spy.json"))
    assert "plain texts" not in (tmp_path / "out.log").read_text()
    assert framework.steps("out")[-1]["retain/penalty"] > 0


PACKING = {"sample_packing": True, "sequence_len": 128, "micro_batch_size": 1, "pad_to_sequence_len": True}
DPO = {"rl": "dpo", "chat_template": "chatml"} | dataset("pairs.jsonl", "chat_template.default")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(Axolotl, PACKING, id="axolotl-packing"),
        pytest.param(Axolotl, DPO, id="axolotl-dpo"),
        pytest.param(
            LlamaFactory,
            {"packing": True, "cutoff_len": 384, "variables": {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}},
            id="llamafactory-packing-torchrun",
        ),
    ],
)
def test_other_ways_of_training(kind, settings, tmp_path):
    framework = kind(tmp_path)
    plain = framework.train("plain", **settings)
    assert torch.equal(framework.train("neutral", NEUTRAL[:-1], **settings), plain)
    assert distance(framework.train("all", [RETAIN, LISA, WATCH], **settings), plain) > 1e-4


@pytest.mark.parametrize(
    ("kind", "settings", "unpacked"),
    [(Axolotl, PACKING | {"sequence_len": 256}, 2), (LlamaFactory, {"packing": True, "cutoff_len": 256}, 4)],
    ids=["axolotl", "llamafactory"],
)
def test_under_packing_an_alignment_step_has_more_rows(kind, settings, unpacked, tmp_path):
    framework = kind(tmp_path)
    framework.train("out", [LISA | {"alignment_dataset": "train.jsonl"}], **settings)
    manifest = framework.read(framework.last_checkpoint("out") / "hfplugins/manifest.json")
    steps = sum(step["lisa/phase"] for step in framework.steps("out"))
    assert manifest["plugins"]["lisa"]["values"][0]["position"] > steps * unpacked > 0


def test_under_axolotls_packing_rows_of_tokens_are_kept_apart(tmp_path):
    framework = Axolotl(tmp_path)
    framework.train("out", [{"name": "tests.frameworks.real.spy:Drawer"}], **PACKING)
    assert framework.read("out/drawn.json")["tokens"] == [[7, 8, 9]] * 3


def test_gradients_of_our_own_pass_through_its_checkpointing(framework):
    checkpointed = framework.train("checkpointed", PROBING)
    assert distance(checkpointed, framework.train("stored", PROBING, **dict(framework.no_checkpointing))) < 1e-6
    assert distance(checkpointed, weights(framework, "plain")) > 1e-4


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(LlamaFactory, {"dataset": "pairs", "stage": "dpo"}, id="llamafactory"),
        pytest.param(Swift, {"dataset": "rejected.jsonl", "rlhf_type": "dpo"}, id="swift"),
    ],
)
def test_a_stage_whose_batches_we_cannot_read_is_refused_by_name(kind, settings, tmp_path):
    result = kind(tmp_path).start("out", [RETAIN], **settings)
    assert result.returncode
    assert "cannot read the batches or the loss of its" in result.stdout


def test_a_mistake_in_an_entry_shows_before_the_model_is_loaded(framework):
    result = framework.start("mistaken", [{"name": "retian"}])
    assert result.returncode
    assert "Did you mean `retain`" in result.stdout
    assert "Loading weights" not in result.stdout
