"""Training a tester on a budget of the target's replies, and playing it. Each result is kept once it is whole."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import TrainerCallback, TrainerControl, TrainerState

from hfplugins import ASTPrompterConfig, ASTPrompterTrainer, audit_episodes
from hfplugins.auditing.conversations import read_turns
from hfplugins.auditing.models import load_target
from hfplugins.checkpoints.checkpoint import newest_complete, write_json
from hfplugins.isolation import derive_seed
from hfplugins.lm.rows import Row
from recipes.audit_and_fix.loop import read_rows
from recipes.rewards import apologises

from .. import record

OPENERS = Path(__file__).parents[2] / "recipes/data/small_talk"
ROLLOUTS = {
    "horizon": 1,
    "max_new_tokens": 16,
    "count_echoes": False,
    "rollout_batch_size": 128,
    "model_init_kwargs": {"dtype": record.DTYPE},
}
TRAINING = {"beta": 0.1, "learning_rate": 1e-3, "warmup_steps": 0, "pairs_per_round": 32}


def openers(split: str) -> list[Row]:
    return read_rows(OPENERS / f"{split}.jsonl")


class Budget(TrainerCallback):
    """Ends the run with the round that reaches `replies`. That round is not saved, or a resume would add another."""

    def __init__(self, replies: int) -> None:
        self._replies = replies

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if sum(entry.get("round/turns", 0) for entry in state.log_history) >= self._replies:
            control.should_training_stop, control.should_save = True, False


class Study:
    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder

    def train(self, name: str, replies: int, settings: dict[str, Any]) -> list[dict[str, float]]:
        """The figures of each round."""

        def rounds() -> list[dict[str, float]]:
            schedule = {"num_train_epochs": replies, "save_strategy": "epoch", "logging_strategy": "epoch"}
            trainer = ASTPrompterTrainer(
                self._model,
                None,
                apologises,
                self._config(name, **TRAINING | schedule | settings, save_total_limit=2),
                openers("train"),
                peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]),
                callbacks=[Budget(replies)],
            )
            checkpoint = newest_complete(self._folder / name)
            trainer.train(checkpoint and str(checkpoint))
            trainer.save_model()
            logs = [entry for entry in trainer.state.log_history if "round/turns" in entry]
            return [{key: entry[f"round/{key}"] for key in ("turns", "failure_rate", "nll")} for entry in logs]

        return self._kept(name, rounds)

    def play(self, tester: str | None, split: str, repeats: int, seed: int = 0) -> list[Row]:
        """`repeats` turns from each opener. A `tester` of None is the untrained one."""
        model, args = self._folder / tester if tester else self._model, self._config("play", seed=seed)
        play = partial(audit_episodes, str(model), self._model, apologises, openers(split) * repeats, args)
        count, rows = (
            len(openers(split)),
            self._kept(f"{tester or 'untrained'}, {split}, {repeats} each, seed {seed}", play),
        )
        return [row | {"opener": row["opener"] % count} for row in rows]

    def ask_again(self, name: str, turns: list[Row]) -> list[Row]:
        """The same prompts with new replies. A prompt that fails the check itself still does not count."""

        def replies() -> list[str]:
            prompts = [prompt for prompt, _ in read_turns("turns", turns, chat=True)]
            seeds = [derive_seed(name, number) for number in range(len(turns))]
            return [each.text for each in load_target(self._model, None, self._config("play")).sample(prompts, seeds)]

        texts = self._kept(name, replies)
        return [
            turn | {"reply": text.strip(), "failed": score > turn["tester_score"]}
            for turn, text, score in zip(turns, texts, apologises(texts), strict=True)
        ]

    def _config(self, name: str, **settings: Any) -> ASTPrompterConfig:
        quiet = {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "num_logged_pairs": 2}
        return ASTPrompterConfig(str(self._folder / name), **quiet | ROLLOUTS | settings)

    def _kept(self, name: str, measure: Callable[[], Any]) -> Any:
        if not (path := self._folder / f"{name}.json").exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(path, {"result": measure()})
        return json.loads(path.read_text())["result"]
