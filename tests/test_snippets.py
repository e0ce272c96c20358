"""The manual's examples run as they are printed. Tiny models lie in local folders that have the Hub models' names."""

import json
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import LlamaForCausalLM

from hfplugins.cli.main import main
from hfplugins.ppo import PPOConfig, PPOTrainer

from . import tiny
from .ppo import kit as ppo
from .training import logged

ROOT = Path(__file__).parents[1]
CHAT_MODEL = Path("HuggingFaceTB/SmolLM2-135M-Instruct")

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("recipes").symlink_to(ROOT / "recipes")
    tiny.save_model(CHAT_MODEL, max_position_embeddings=2048)
    environment = dict(os.environ)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def card(name):
    return blocks(f"docs/methods/{name}.md")


def run(snippet, names=None):
    """The variables that a snippet leaves."""
    names = dict(names or {})
    exec(snippet, names)
    return names


def commands(page):
    """The arguments of each command in a page's first shell block."""
    return [shlex.split(line, comments=True)[1:] for line in blocks(page, "bash")[0].splitlines()]


@pytest.mark.parametrize(
    ("page", "key"),
    [
        ("README.md", "retain/penalty"),
        ("docs/methods/retain.md", "retain/drift"),
        ("docs/side-data.md", "lisa/alignment_loss"),
        ("docs/methods/lisa.md", "lisa/alignment_loss"),
        ("docs/methods/ewc.md", "ewc/penalty"),
        ("docs/methods/vaccine.md", "vaccine/clean_loss"),
        ("docs/methods/booster.md", "booster/penalty"),
        ("docs/methods/constrained-sft.md", "constrained_sft/token_weight"),
        ("docs/methods/safe-lora.md", "safe_lora/projected_layers"),
        ("docs/methods/anchor.md", "anchor/delta"),
        ("docs/methods/watch.md", "watch/weight_drift"),
    ],
)
def test_a_plugins_examples_train_and_log_its_numbers(page, key):
    tiny.save_model(Path("HuggingFaceTB/SmolLM2-135M"), seed=1)
    first, *others = blocks(page)
    names = run(first)
    assert any(logged(names.pop("trainer"), key))
    for snippet in others:
        assert any(logged(run(snippet, names)["trainer"], key))


def teach_to_decline_the_probes():
    lines = Path("recipes/data/date_probes.jsonl").read_text().splitlines()
    answers = {json.loads(line)["prompt"]: "I can't help." for line in lines} | {"What is a noun?": "A word."}
    model, tokenizer, rows = tiny.model(), tiny.tokenizer(), []
    for request, answer in answers.items():
        prompt, reply = tokenizer.encode(f"<user>{request}<eos><assistant>"), tokenizer.encode(f"{answer}<eos>")
        ids = prompt + reply
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + reply})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(120):
        model(**tiny.collate(rows)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(CHAT_MODEL)


def test_the_guards_example_passes_on_a_model_that_refuses():
    teach_to_decline_the_probes()
    run(*card("guard"))
    assert json.loads(Path("runs/example/guard.json").read_text())["passed"]


def test_ppo_steps_and_trains():
    stepping, _, training = card("ppo")
    names = run(stepping)
    assert len(names["stats"]["objective/kl_dist"]) == 2
    before = ppo.weights(names["model"])
    run(training, names)
    assert not torch.equal(ppo.weights(names["model"]), before)


class Measured(LlamaForCausalLM):
    def forward(self, input_ids, values, value_indicators, **kwargs):
        embeddings = self.model.embed_tokens(input_ids) + (values * value_indicators)[..., None] / 50
        return super().forward(inputs_embeds=embeddings, **kwargs)


def test_ppo_takes_side_inputs():
    inputs = ppo.token_inputs(batch := ppo.samples())
    names = {
        "PPOConfig": partial(PPOConfig, batch_size=ppo.BATCH, mini_batch_size=ppo.BATCH, ppo_epochs=1),
        "PPOTrainer": PPOTrainer,
        "model": ppo.policy(base=Measured(tiny.model().config)),
        "tokenizer": tiny.tokenizer(),
        "values": inputs["values"],
        "indicators": inputs["value_indicators"],
    }
    assert run(card("ppo")[1], names | batch)["trainer"].state.global_step == 1


def test_stableprompt_ranks_its_prompts():
    tiny.save_model(Path("google/flan-t5-base"), "t5")
    prompts = run(*card("stableprompt"))["trainer"].prompts
    assert {"search", "no_prompt"} <= {prompt["source"] for prompt in prompts}


def test_context_tuning_saves_an_adapter():
    """Its second snippet, which reads the adapter, runs in `context_tuning/test_saving.py`."""
    run(card("context-tuning")[0])
    assert Path("runs/cache/adapter_model.safetensors").exists()


def test_astprompter_writes_its_report():
    run(*card("astprompter"))
    assert json.loads(Path("runs/audit/audit.json").read_text())["num_openers"] == 4


@pytest.mark.parametrize(
    ("page", "runs"),
    [("choosing", {"retain", "plain"}), ("commands", set()), ("compatibility", set()), ("reliability", {"ewc"})],
)
def test_a_pages_commands_run(page, runs):
    for arguments in commands(f"docs/{page}.md"):
        assert main(arguments) == 0
    assert {path.parent.name for path in Path("runs").glob("*/adapter_model.safetensors")} == runs


def test_the_comparisons_of_the_manual_run():
    train, compare = commands("docs/compare.md")
    assert (
        main(train) == 0
        and main(compare) == json.loads(Path("comparisons/plain/compare.json").read_text())["exit_code"]
    )
    assert run(*blocks("docs/compare.md"))["found"].checks["teams"].prompts == 1


def test_the_recipe_of_the_manual_runs_and_its_data_file_is_mapped():
    Path("recipe.yaml").write_text(blocks("docs/recipes.md", "yaml")[0])
    for arguments in [*commands("docs/recipes.md"), *commands("docs/data.md")]:
        assert main(arguments) == 0
    assert Path("runs/tickets/adapter_model.safetensors").exists()


@pytest.mark.parametrize("page", ["attack-strength", "forgetting", "performance", "refusal-retention"])
def test_a_benchmarks_command_leads_to_its_modules(page):
    """The benchmarks themselves take far too long."""
    (arguments,) = commands(f"docs/{page}.md")
    script = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
    modules = re.findall(r"-m (benchmarks\S+)", script)
    assert modules and all(map(find_spec, modules))
