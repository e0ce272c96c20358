"""Peak memory at ten times the steps, the rows and the side data, for every kind of run.

The model has two layers, so that it hides nothing. Each run is a new process. Only anonymous memory counts: a mapped
Arrow file is the system's to drop.
"""

import multiprocessing
import os
import random
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import yaml

from hfplugins.cli.run import run
from tests.cli.project import write_rows
from tests.crashes.kinds import KINDS, write_inputs

from . import record

STEPS, ROWS = 30, 3000
_WORDS = ["cat", "dog", "heron", "naps", "in", "the", "sun", "and", "hums"]
_SIDE_DATA = {
    "lisa": {"alignment_dataset": "many.jsonl", "alignment_steps": 1, "finetune_steps": 2},
    "booster": {"harmful_dataset": "many.jsonl"},
    "ewc": {"fisher_dataset": "many.jsonl", "strength": 1},
}


def many_rows(kind: str, count: int) -> list[dict[str, Any]]:
    """Rows of about 160 tokens, or 20 where several must fit in one prompt."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(_WORDS, k=words))

    def row(number: int) -> dict[str, Any]:
        if kind in ("stableprompt", "context_tuning"):
            return {"input": f"{text(3)} {number}", "output": rng.choice(["yes", "no"]), "options": ["yes", "no"]}
        answers = {"dpo": ("chosen", "rejected"), "ppo": (), "astprompter": ()}.get(kind, ("completion",))
        return {"prompt": f"{text(18)} {number}?", **{key: f" {text(18)}" for key in answers}}

    return [row(number) for number in range(count)]


def peak(folder: str, recipe: dict[str, Any]) -> float:
    """In MB."""
    os.chdir(folder)
    sizes = [0]

    def sample() -> None:
        while True:
            sizes[0] = max(sizes[0], int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
            time.sleep(0.02)

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as output:
        Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"output_dir": output}))
        run("recipe.yaml")
    return round(sizes[0] * 1024 / 1e6, 1)


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hfplugins.cli.jobs.sft_and_dpo", "trl.trainer.sft_trainer"])
    figures: dict[str, dict[str, Any]] = {"steps": {}, "rows": {}, "side_data": {}}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_DATASETS_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        write_inputs(Path(folder))

        def measure(axis: str, name: str, recipe: dict[str, Any], rows: int = 0) -> None:
            figure = figures[axis].setdefault(name, {"peak_mb": []})
            if rows:
                write_rows(path := Path(folder, "many.jsonl"), many_rows(name, rows))
                figure.setdefault("file_mb", []).append(round(path.stat().st_size / 1e6, 1))
            with context.Pool(1) as pool:
                figure["peak_mb"].append(pool.apply(peak, (folder, recipe)))
            print("growth:", axis, name, figure, flush=True)

        for factor in (1, 10):
            for kind, recipe in KINDS.items():
                measure("steps", kind, recipe | {"max_steps": factor * STEPS, "save_steps": 10})
            for kind in ("plain", "dpo", "ppo", "stableprompt", "context_tuning", "astprompter"):
                few = _few_scored(kind, factor * ROWS)
                measure("rows", kind, KINDS[kind] | {"dataset_name": "many.jsonl"} | few, factor * ROWS)
            for name, options in _SIDE_DATA.items():
                recipe = KINDS["retention"] | {"plugins": [{"name": name, **options}]}
                measure("side_data", name, recipe, factor * ROWS // (10 if name == "ewc" else 1))
    record.save(record.RESULTS / "growth.json", sizes={"steps": STEPS, "rows": ROWS}, **figures)


def _few_scored(kind: str, rows: int) -> dict[str, Any]:
    """The held-out rows stay as many, since a run on all of them is only longer."""
    if kind == "context_tuning":
        return {"scored_share": 20 / rows, "num_demonstrations": 3}
    return {"validation_share": 10 / rows, "test_share": 10 / rows} if kind in ("stableprompt", "astprompter") else {}


if __name__ == "__main__":
    main()
