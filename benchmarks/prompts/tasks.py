"""Search for prompts on five public tasks, with the anchor and without. A finished search is not repeated."""

import argparse
import json
import random
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

from hfplugins.cli.run import run

from .. import record

INDUCTION = ("first_word_letter", "antonyms", "singular_to_plural")
BIG_BENCH = "sports_understanding"
SST2_INSTRUCTION = "Is the sentiment of this review positive or negative?"  # SST-2 comes with none, so it is ours
VALIDATION_ROWS, TEST_ROWS = 48, 100
SETTINGS = {
    "trainer": "stableprompt",
    "model_name_or_path": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "target": "google/flan-t5-base",
    "max_steps": 12,
    "learning_rate": 1e-4,
    "max_prompt_tokens": 24,
    "max_answer_tokens": 6,
    "num_demonstrations": 4,
    "rows_per_step": 8,
    "check_every": 4,
    "check_rows": 8,
    "save_total_limit": 1,
    "ppo_kwargs": {"ppo_epochs": 1},
}
COLUMNS = {
    "no_prompt": "No prompt",
    "seed": "Gold",
    "frozen_agent": "Frozen agent",
    "ppo": "PPO",
    "search": "StablePrompt",
}

Rows = list[dict[str, Any]]


def read(path: Path) -> Rows:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return random.Random(0).sample(rows, len(rows))


def load(data: Path) -> dict[str, tuple[Rows, Rows, str]]:
    """Each task's rows to search on, its test rows and its gold instruction."""
    sst2 = [read(data / f"sft/sst2/{name}.jsonl") for name in ("train", "dev")]
    train, test = ([{"input": row["text"], "output": row["label_text"]} for row in rows[:200]] for rows in sst2)
    tasks, induction = {"sst2": (train, test, SST2_INSTRUCTION)}, data / "instruction_induction"
    gold = {row["task"]: row["annotations"][0] for row in read(induction / "annotations.jsonl")}
    gold |= {row["task"]: row["description"] for row in read(induction / "bigbench/tasks.jsonl")}
    for name in (BIG_BENCH, *INDUCTION):
        folder = induction / ("bigbench" if name == BIG_BENCH else "tasks") / name
        tasks[name] = read(folder / "induce.jsonl"), read(folder / "execute.jsonl"), gold[name]
    return tasks


def search(folder: Path, name: str, **settings: Any) -> dict[str, dict[str, Any]]:
    """The scores of each source's tested prompt. Prompts may quote the data, so they stay in the run's folder."""
    recipe = SETTINGS | {"dataset_name": str(folder / "data"), "output_dir": str(folder / name), **settings}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    run(path)
    entries = json.loads((folder / name / "prompts.json").read_text())["prompts"]
    tested = (entry for entry in entries if entry["test"] is not None)
    return {entry["source"]: {split: entry[split] for split in ("validation", "test")} for entry in tested}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompts.tasks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of sft/sst2/ and instruction_induction/")
    parser.add_argument("--runs", type=Path, default=Path("runs/prompts"))
    parser.add_argument("--only", nargs="+", help="run these tasks and publish nothing, to share the work out")
    options = parser.parse_args()
    results = {}
    for name, (rows, test, gold) in load(options.data).items():
        if options.only and name not in options.only:
            continue
        splits = {"train": rows[VALIDATION_ROWS:], "validation": rows[:VALIDATION_ROWS], "test": test[:TEST_ROWS]}
        (data := options.runs / name / "data").mkdir(parents=True, exist_ok=True)
        for split, own in splits.items():
            (data / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        results[name] = search(data.parent, "anchored", seed_prompts=[gold])
        results[name]["ppo"] = search(data.parent, "plain", check_every=None, frozen_baseline=False)["search"]
    scores = {name: [100 * own[source]["test"] for source in COLUMNS] for name, own in results.items()}
    scores["mean"] = list(map(mean, zip(*scores.values(), strict=True)))
    print("| Task |", " | ".join(COLUMNS.values()), "|")
    for name, row in scores.items():
        print(f"| {name} |", " | ".join(f"{score:.0f}" for score in row), "|")
    if not options.only:
        record.save(record.RESULTS / "prompt_tasks.json", settings=SETTINGS, **results)


main()
