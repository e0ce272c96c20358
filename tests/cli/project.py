"""A user's working directory, with a recipe for a tiny model, and the callbacks that such recipes name."""

import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import TrainerCallback

from hfplugins.cli.main import main
from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import prepare, run
from tests import tiny
from tests.context_tuning.kit import rows as few_shot_rows
from tests.libraries import checkpointing

ROOT = Path(__file__).parents[2]
LISA = {"name": "lisa", "alignment_dataset": "side.jsonl", "rho": 5, "alignment_steps": 1, "finetune_steps": 2}
STOP = {"name": "tests.cli.project:Stop"}
_NO_TRAINER_KEYS = dict.fromkeys(["per_device_train_batch_size", checkpointing(), "disable_tqdm"], ...)
_PROMPTS = [{"prompt": row["prompt"]} for row in tiny.text_rows(24)]
# For each `trainer`, rows that it reads and the keys that it needs.
KINDS = {
    "sft": (tiny.chat_rows(8), {}),
    "dpo": (tiny.preference_rows(8), {}),
    "ppo": (
        _PROMPTS,
        _NO_TRAINER_KEYS | {"reward_funcs": ["tests.cli.project:nothing"], "batch_size": 8, "mini_batch_size": 4},
    ),
    "stableprompt": (few_shot_rows(32), _NO_TRAINER_KEYS | {"num_demonstrations": 1, "max_prompt_tokens": 4}),
    "context_tuning": (few_shot_rows(8), {}),
    "astprompter": (_PROMPTS, {"scorer": "tests.cli.project:nothing"}),
}


class Project:
    def __init__(self, model: Path, capsys: pytest.CaptureFixture[str]) -> None:
        self.model = model
        self._capsys = capsys
        write_rows("train.jsonl", tiny.text_rows(12))
        write_rows("side.jsonl", tiny.text_rows(6, seed=1))
        write_rows("pairs.jsonl", tiny.preference_rows(12))

    def recipe(self, more: str = "", **settings: Any) -> str:
        """Write the recipe. A setting of `...` is left out, and `more` is appended as typed."""
        base = {
            "model_name_or_path": str(self.model),
            "dataset_name": "train.jsonl",
            "output_dir": "out",
            "max_steps": 4,
            "learning_rate": 0.01,
            "per_device_train_batch_size": 2,
            "bf16": False,
            checkpointing(): False,
            "disable_tqdm": True,
        }
        content = {key: value for key, value in (base | settings).items() if value is not ...}
        Path("recipe.yaml").write_text(yaml.safe_dump(content, sort_keys=False) + more)
        return "recipe.yaml"

    def check(self, *flags: str) -> str:
        """What `hfplugins check` says of a recipe that passes."""
        self._capsys.readouterr()
        code, said = main(["check", "recipe.yaml", *flags]), self._capsys.readouterr()
        assert code == 0, said.err
        assert "the dry run failed" not in said.out
        return said.out

    def error(self, *flags: str, command: str = "run") -> str:
        """What the command says in refusing the recipe."""
        self._capsys.readouterr()
        assert main([command, "recipe.yaml", *flags]) == 2
        return self._capsys.readouterr().err

    def early_error(self, *flags: str) -> str:
        """The same, with a model that cannot load: the mistake must be found before that is."""
        Path("no_model").mkdir(exist_ok=True)
        return self.error("--model_name_or_path", "no_model", *flags)


class Crash(Exception):
    pass


class Stop(TrainerCallback):
    """Ends the run after the step that the environment names, which leaves the recipe the same."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if os.environ.get("CRASH_AFTER") == str(state.global_step):
            raise Crash

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if os.environ.get("SIGTERM_AFTER") == str(state.global_step):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(3.5)  # the trainer waits 3 seconds before it acts

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if os.environ.get("CRASH_AFTER") == "end":
            raise Crash


class Witness(TrainerCallback):
    """Writes down how many elements of the trainable weights this process holds, and how many there are."""

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        trained = [p for p in model.parameters() if p.requires_grad]
        held = sum(getattr(p, "ds_tensor", p).numel() for p in trained)
        total = sum(getattr(p, "ds_numel", p.numel()) for p in trained)
        Path(args.output_dir, f"held-{args.process_index}.json").write_text(json.dumps([held, total]))


def nothing(completions: list[Any], **kwargs: Any) -> list[float]:
    return [0.0] * len(completions)


def crash(recipe: str, after: int | str, *flags: str) -> None:
    """Run a recipe that lists `STOP`, and have it die after this step, or at the `"end"`."""
    os.environ["CRASH_AFTER"] = str(after)
    with pytest.raises(Crash):
        run(recipe, flags)
    del os.environ["CRASH_AFTER"]


def write_rows(path: str | Path, rows: list[dict[str, Any]]) -> None:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def weights(folder: str | Path) -> dict[str, torch.Tensor]:
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def distance(one: str | Path, other: str | Path) -> float:
    """The largest difference between the weights saved in two folders."""
    first, second = weights(one), weights(other)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def build_trainer(recipe, flags=()):
    """The trainer of a recipe, with its plugins. It has not trained, and what `output_dir` holds is not looked at."""
    return prepare(read_recipe(recipe, flags)).runs()[0].build()
