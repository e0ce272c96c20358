"""The snippets and commands of the method cards run as they are printed, on tiny models and rows."""

import ast
import csv
import json
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from transformers import EarlyStoppingCallback, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

import hfplugins
from hfplugins.cli.main import main
from hfplugins.ppo import PPOConfig, PPOTrainer

from . import tiny
from .auditing import kit as auditing
from .context_tuning import kit as context_tuning
from .ppo import kit as ppo
from .prompt_search import kit as prompt_search
from .training import logged, trainer

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    environment = dict(os.environ)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


def blocks(card, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/methods/{card}.md").read_text(), re.DOTALL)


def run(snippet, **names):
    """The names that it leaves. It may use the package's without importing them."""
    names = {name: getattr(hfplugins, name) for name in hfplugins.__all__} | names
    exec(snippet, names)
    return names


def trainers(snippet, evaluates=False, **names):
    """Each `trainer` that a snippet builds, once it has trained. A `...` among the arguments is the usual ones."""

    def sft(_, **given):
        args = tiny.arguments("out", SFTConfig, eval_strategy="steps" if evaluates else "no")
        usual = {"args": args, "train_dataset": rows, "eval_dataset": rows if evaluates else None}
        return SFTTrainer(tiny.model(), processing_class=tiny.tokenizer(), **usual | given)

    def drop_in(cls, model, args, _, **given):
        usual = {"data_collator": tiny.collate, "train_dataset": tiny.token_rows(16)}
        return cls(model, args, processing_class=tiny.tokenizer(), **usual, **given)

    rows = Dataset.from_list(tiny.text_rows(8))
    drop_ins = ("VaccineTrainer", "RandomVaccineTrainer", "LisaTrainer", "EWCTrainer")
    names |= {name: partial(drop_in, getattr(hfplugins, name)) for name in drop_ins}
    names |= {"SFTTrainer": sft, "model": tiny.model(), "args": tiny.arguments("out"), "rows": rows}
    for statement in map(ast.unparse, ast.parse(snippet).body):
        names = run(statement, **names)
        if statement.startswith("trainer = "):
            names["trainer"].train()
            yield names["trainer"]


@pytest.mark.parametrize(
    ("card", "key"), [("vaccine", "vaccine/clean_loss"), ("lisa", "lisa/alignment_loss"), ("ewc", "ewc/penalty")]
)
def test_a_callback_and_its_trainer_log_the_methods_numbers(card, key):
    (snippet,) = blocks(card)
    assert [bool(logged(each, key)) for each in trainers(snippet, alignment_rows=tiny.chat_rows(4))] == [True, True]


def test_random_vaccine_changes_the_loss():
    (snippet,) = blocks("random-vaccine")
    (plain,) = trainers("trainer = SFTTrainer(...)")
    (stock := trainer("out")).train()
    for noisy, clean in zip(trainers(snippet), (plain, stock), strict=True):
        assert 0 < abs(logged(noisy, "loss")[0] - logged(clean, "loss")[0]) < 1


def test_the_anchor_checks_under_both_trainers():
    def looping(_, callbacks):
        return ppo.looping(callbacks=callbacks, max_steps=1)

    (snippet,) = blocks("anchor")
    built = trainers(snippet, evaluates=True, PPOTrainer=looping, score_fn=lambda model: 1.0)
    assert [sum("anchor/delta" in line for line in each.state.log_history) for each in built] == [4, 1]


def test_the_watch_logs_and_its_rate_stops_a_run_and_steers_the_anchor():
    def config(_, **given):
        return tiny.arguments("out", SFTConfig, max_steps=9, save_strategy="steps", save_steps=1, **given)

    rows = {"probes": ["1+1"], "questions": ["cat"], "held_out_rows": tiny.chat_rows(2)}
    snippet = "".join(blocks("watch"))
    watched, stopped, anchored = trainers(
        snippet, SFTConfig=config, EarlyStoppingCallback=EarlyStoppingCallback, **rows
    )
    assert logged(watched, "watch/embedding_drift")[-1] > 0
    assert stopped.state.global_step == 4
    assert logged(anchored, "anchor/holds") == [1]


class Measured(LlamaForCausalLM):
    def forward(self, input_ids, values, value_indicators, **kwargs):
        embeddings = self.model.embed_tokens(input_ids) + (values * value_indicators)[..., None] / 50
        return super().forward(inputs_embeds=embeddings, **kwargs)


def test_ppo_steps_takes_side_inputs_and_trains():
    stepping, side_inputs, training = blocks("ppo")
    batch, names = ppo.samples(count=16), {"PPOTrainer": PPOTrainer, "tokenizer": tiny.tokenizer()}
    first = run(stepping, name=tiny.save_model(Path("model")), **batch, **names)
    assert len(first["stats"]["objective/kl_dist"]) == 16

    small = partial(PPOConfig, batch_size=ppo.BATCH, mini_batch_size=ppo.BATCH, ppo_epochs=1, max_steps=1)
    inputs = ppo.token_inputs(batch := ppo.samples())
    names |= {"PPOConfig": small, "values": inputs["values"], "indicators": inputs["value_indicators"]}
    model = ppo.policy(base=Measured(tiny.model().config))
    assert run(side_inputs, model=model, **batch, **names)["trainer"].state.global_step == 1

    before = ppo.weights(model := ppo.policy())
    run(training, config=small(), model=model, dataset=ppo.PROMPTS, **names)
    assert not torch.equal(ppo.weights(model), before)


def test_stableprompt_ranks_its_prompts():
    (snippet,), name = blocks("stableprompt"), tiny.save_model(Path("model"), max_position_embeddings=512)
    splits = {"train_rows": (0, 8), "validation_rows": (8, 12), "test_rows": (12, 14)}
    rows = {split: prompt_search.rows(*span) for split, span in splits.items()}
    config = partial(hfplugins.StablePromptConfig, max_steps=1, max_prompt_tokens=4, min_prompt_chars=0)
    built = run(snippet, agent=name, target=None, StablePromptConfig=config, **rows)["trainer"]
    assert list(built.prompts[0]) == ["source", "prompt", "validation", "test"]


def test_context_tuning_saves_an_adapter():
    """Its second snippet, which reads the adapter, runs in `context_tuning/test_saving.py`."""
    rows = {"demonstrations": context_tuning.DEMOS, "test_rows": context_tuning.QUERIES}
    model = tiny.save_model(Path("model"))
    run(blocks("context-tuning")[0], model=model, ContextTuningConfig=context_tuning.arguments, **rows)
    assert Path("runs/cache/adapter_model.safetensors").exists()


def test_astprompter_writes_its_report():
    (snippet,), model = blocks("astprompter"), tiny.save_model(Path("model"))
    classifier = tiny.save_model(Path("classifier"), "bert", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    openers = {"openers": auditing.OPENERS, "validation_openers": ["ox"], "test_openers": auditing.HELD_OUT}
    config = partial(auditing.arguments, max_steps=1)
    run(snippet, tester=model, target=model, classifier=classifier, ASTPrompterConfig=config, **openers)
    assert json.loads(Path("runs/audit/audit.json").read_text())["num_openers"] == 3


@pytest.mark.parametrize(
    ("card", "flags", "written"),
    [
        ("stableprompt", "--target model --max_steps 1 --max_prompt_tokens 4", "runs/stableprompt/prompts.json"),
        ("context-tuning", "--num_train_epochs 1", "runs/context_tuning/rows/42/context_tuning.json"),
        ("astprompter", "--target model --max_steps 1 --max_new_tokens 3", "runs/other/audit.json"),
    ],
)
def test_a_cards_commands_run(card, flags, written):
    Path("recipes").symlink_to(ROOT / "recipes")
    for seed, name in enumerate(["model", "OTHER"]):
        tiny.save_model(Path(name), seed=seed, max_position_embeddings=512)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, context_tuning.rows(8))))
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *(row.values() for row in prompt_search.rows(0, 32))])
    (commands,) = blocks(card, "bash")
    for command in commands.splitlines():
        _, verb, recipe, *own = shlex.split(command)
        assert main([verb, recipe, "--model_name_or_path", "model", *flags.split(), *own]) == 0
    assert Path(written).exists()
