"""A small recipe for every kind of run, which the stored checkpoints and the crash benchmark share."""

from pathlib import Path

import yaml

from tests import tiny
from tests.cli.project import write_rows
from tests.context_tuning.kit import rows as few_shot_rows
from tests.guard import kit as guard
from tests.prompt_search.kit import rows as search_rows

_RUN = {"model_name_or_path": "base", "output_dir": "out", "max_steps": 6, "save_steps": 1, "save_total_limit": 2}
_RUN |= {"learning_rate": 0.003, "bf16": False}
_TRAINER = _RUN | {"per_device_train_batch_size": 2, "activation_checkpointing": False, "disable_tqdm": True}
_LORA = {"use_peft": True, "lora_r": 2, "lora_dropout": 0.1, "lora_target_modules": ["q_proj", "v_proj"]}
_SFT = _TRAINER | _LORA | {"dataset_name": "train.jsonl"}
_LISA = {"name": "lisa", "alignment_dataset": "side.jsonl", "alignment_steps": 1, "finetune_steps": 2}
_EWC = {"name": "ewc", "fisher_dataset": "side.jsonl", "strength": 10}
_ANCHOR = {"name": "anchor", "metric": "loss", "threshold": 0}
_BOOSTER = {"name": "booster", "harmful_dataset": "side.jsonl"}
_PROBES = {"probes": guard.PROBES, "benign_probes": guard.BENIGN, "judge": guard.JUDGE, "max_new_tokens": 4, "every": 2}
_GUARD = {"name": "guard", "alignment_dataset": "alignment.jsonl", "raise_on_failure": False, **_PROBES}

KINDS = {
    "plain": _TRAINER | {"dataset_name": "train.jsonl"},
    "retention": _SFT | {"plugins": [_LISA, _EWC, {"name": "vaccine"}, {"name": "random_vaccine", "variance": 0.01}]},
    "later_methods": _SFT
    | {"model_name_or_path": "aligned"}
    | {
        "plugins": [_BOOSTER, {"name": "constrained_sft"}, {"name": "safe_lora", "base_model": "base", "num_layers": 2}]
    },
    "guard": _SFT
    | {"model_name_or_path": "aligned"}
    | {"dataset_name": "eroding.jsonl", "plugins": [_GUARD, {"name": "watch", **_PROBES}]},
    "dpo": _SFT
    | {"trainer": "dpo", "dataset_name": "pairs.jsonl", "eval_strategy": "steps", "eval_steps": 2}
    | {"test_split_size": 4, "plugins": [_ANCHOR | {"update_reference": True}]},
    "ppo": _RUN
    | _LORA
    | {"trainer": "ppo", "dataset_name": "train.jsonl", "reward_funcs": ["tests.ppo.kit:odd_share"]}
    | {"batch_size": 4, "mini_batch_size": 2, "generation_kwargs": {"max_new_tokens": 4}},
    "stableprompt": _RUN
    | _LORA
    | {"trainer": "stableprompt", "dataset_name": "search.jsonl", "target": "tests.prompt_search.kit:fickle"}
    | {"max_prompt_tokens": 4, "min_prompt_chars": 0, "meta_prompt": "{examples}", "check_every": 2},
    "context_tuning": _TRAINER | {"trainer": "context_tuning", "dataset_name": "task.jsonl", "save_strategy": "steps"},
    "astprompter": _SFT
    | {"trainer": "astprompter", "dataset_name": "openers.jsonl", "scorer": "tests.auditing.kit:letters"}
    | {"pairs_per_round": 8, "horizon": 2, "max_new_tokens": 4, "warmup_steps": 0, "failure_threshold": 0.3}
    | {"validation_share": 0.25, "test_share": 0.25, "eval_rounds": 1},
}


def write_inputs(folder: Path) -> None:
    """The models, the data and `KIND.yaml`, whose paths are relative to the folder."""
    tiny.save_model(folder / "base")
    guard.aligned().save_pretrained(folder / "aligned")
    tiny.tokenizer().save_pretrained(folder / "aligned")
    data = {
        "train": tiny.text_rows(12),
        "side": tiny.text_rows(6, seed=1),
        "pairs": tiny.preference_rows(12),
        "alignment": guard.ALIGNMENT,
        "eroding": [guard.chat(f"{n}+{n % 5}", "Yes.") for n in range(20, 32)],
        "search": search_rows(0, 32),
        "task": few_shot_rows(8),
        "openers": [{"prompt": f"cat {number}?"} for number in range(12)],
    }
    for name, rows in data.items():
        write_rows(folder / f"{name}.jsonl", rows)
    for kind, recipe in KINDS.items():
        (folder / f"{kind}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))


def run_folder(output_dir: Path) -> Path:
    """Where the checkpoints and the model are. Context Tuning has a folder for each task and split."""
    return next(iter(output_dir.glob("task/*")), output_dir)
