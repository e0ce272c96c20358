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
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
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
    "lisa": ("alignment_dataset", ROWS, {"alignment_steps": 1, "finetune_steps": 2}),
    "booster": ("harmful_dataset", ROWS, {}),
    "ewc": ("fisher_dataset", ROWS // 10, {"strength": 1}),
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
        (path := Path(output, "recipe.yaml")).write_text(yaml.safe_dump(recipe | {"output_dir": f"{output}/out"}))
        run(path)
    return round(sizes[0] * 1024 / 1e6, 1)


def cases(folder: Path, factor: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    def written(kind: str, count: int) -> str:
        write_rows(folder / (name := f"{kind}-{count}.jsonl"), many_rows(kind, count))
        return name

    for kind in ("plain", "dpo", "ppo", "stableprompt", "context_tuning", "astprompter"):
        yield "rows", kind, KINDS[kind] | {"dataset_name": written(kind, factor * ROWS)} | _fitting(kind, factor * ROWS)
    for name, (key, rows, options) in _SIDE_DATA.items():
        plugin = {"name": name, key: written(name, factor * rows), **options}
        yield "side_data", name, KINDS["retention"] | {"plugins": [plugin]}
    for kind, recipe in KINDS.items():
        yield "steps", kind, recipe | {"max_steps": factor * STEPS, "save_steps": 10}


def _fitting(kind: str, rows: int) -> dict[str, Any]:
    """The held-out rows stay as many, since a run on all of them is only longer."""
    if kind == "context_tuning":
        return {"scored_share": 20 / rows, "num_demonstrations": 3}
    shares = {"validation_share": 10 / rows, "test_share": 10 / rows}
    return {"stableprompt": shares | {"target": None}, "astprompter": shares}.get(kind, {})


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hfplugins.cli.jobs.sft_and_dpo", "trl.trainer.sft_trainer", "tests.crashes.kinds"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_DATASETS_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        write_inputs(Path(folder))

        def measure(factor: int, axis: str, name: str, recipe: dict[str, Any]) -> dict[str, Any]:
            with context.Pool(1) as pool:
                figure = {"axis": axis, "name": name, "factor": factor, "peak_mb": pool.apply(peak, (folder, recipe))}
            print(figure, flush=True)
            return figure

        work = [(factor, *case) for factor in (1, 10) for case in cases(Path(folder), factor)]
        with ThreadPool(2) as threads:
            figures = threads.starmap(measure, work, chunksize=1)
    record.save(record.RESULTS / "memory_scaling.json", sizes={"steps": STEPS, "rows": ROWS}, runs=figures)


if __name__ == "__main__":
    main()
