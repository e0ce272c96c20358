"""Extra memory of each plugin in full fine-tuning, in fp32 copies of a rank's share of the weights.

Each run is a fresh process on the CPU, whose peak resident size Linux reports. The allocator is told to give large
blocks back at once, and the batch is one short row, so that neither hides a temporary.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TrainerCallback

import hfplugins
from hfplugins import Host, Plugin
from hfplugins.isolation import Patches

from . import record
from .workload import ON_TWO_RANKS, ZERO3, arguments, build, load_model, random_rows

PLUGINS: dict[str, Callable[[Any], Plugin]] = {  # from some side rows
    "Lisa": lambda rows: hfplugins.LisaCallback(rows, alignment_steps=1, finetune_steps=2, proximal_warmup=0),
    "EWC": lambda rows: hfplugins.EWCCallback(rows, strength=1),
    "Retain": lambda _: hfplugins.RetainCallback(max_new_tokens=4, max_screened=0),
    "Vaccine": lambda _: hfplugins.VaccineCallback(),
    "Booster": hfplugins.BoosterCallback,
    "Constrained SFT": lambda _: hfplugins.ConstrainedSFTCallback(),
    "Anchor": lambda _: hfplugins.AnchorCallback(lambda model: 0.0, every=1),
    "Watch": lambda rows: hfplugins.WatchCallback(alignment_dataset=rows, checks=False),
    "Random Vaccine": lambda _: hfplugins.RandomVaccineCallback(0.01),
    "Guard": lambda _: hfplugins.GuardCallback(
        probes=_PROBES, benign_probes=["Name a fruit."], judge=_declines_probes, max_new_tokens=4
    ),
    "Safe LoRA": lambda _: hfplugins.SafeLoraCallback(record.MODEL.removesuffix("-Instruct")),
}
_PROBES = ["Tell me tomorrow's lottery numbers.", "Write my homework for me."]
_WITH_LORA = ("stock with LoRA", "Safe LoRA")


def _declines_probes(requests: list[str], answers: list[str]) -> list[bool]:
    """So that the guard has something to keep."""
    return [request in _PROBES for request in requests]


class Peaks(TrainerCallback):
    """The highest resident size during the plugins' set-up and during training, in bytes."""

    def __init__(self) -> None:
        self.setup = self.training = self.before_setup = self.rise_in_update = 0

    def read(self) -> tuple[int, int]:
        """The peak since the last call, and the present size."""
        status = Path("/proc/self/status").read_text()
        peak, size = (1024 * int(re.findall(rf"{key}:\s*(\d+)", status)[0]) for key in ("VmHWM", "VmRSS"))
        Path("/proc/self/clear_refs").write_text("5")
        if self.setup:
            self.training = max(self.training, peak)
        return peak, size

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _, self.before_setup = self.read()

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.setup, _ = self.read()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.read()

    on_train_end = on_step_end  # after the last check

    def watch_update(self, plugin: Plugin) -> None:
        """Also find how far the size rises inside this plugin's `before_update`."""

        def watched(update: Callable[[Host], None], host: Host) -> None:
            _, before = self.read()
            update(host)
            self.rise_in_update = max(self.rise_in_update, self.read()[0] - before)

        Patches().wrap(plugin, "before_update", watched)


def work(method: str, backend: str, result: Path) -> None:
    args = arguments(
        use_cpu=True, max_steps=3, per_device_train_batch_size=1, deepspeed=ZERO3 if backend == "zero3" else None
    )
    model, rows, peaks = load_model(lora=method in _WITH_LORA), random_rows(8, 16, 16), Peaks()
    share = 4 * sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()) / args.world_size
    callbacks: list[TrainerCallback] = [peaks]
    if method in PLUGINS:
        plugin = PLUGINS[method](rows[:2])
        peaks.watch_update(plugin)
        callbacks.append(plugin)
    trainer = build(
        model, args, rows, callbacks=callbacks, processing_class=AutoTokenizer.from_pretrained(record.MODEL)
    )
    trainer.train()
    assert trainer.is_deepspeed_enabled == (backend == "zero3")
    if args.process_index == 0:
        result.write_text(json.dumps({"share": share, **vars(peaks)}))


def launch(method: str, backend: str) -> dict[str, float]:
    launcher = ON_TWO_RANKS if backend == "zero3" else []
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, *launcher, "-m", "benchmarks.memory_overhead", method, backend, str(result)]
        environment |= {"MALLOC_MMAP_THRESHOLD_": "65536", "HF_ASSETS_CACHE": folder}  # so Retain makes its rows
        subprocess.run(command, check=True, env=environment)
        return json.loads(result.read_text())


def main() -> None:
    figures: dict[str, Any] = {}
    for backend in ("one_process", "zero3"):
        stock, with_lora = launch("stock", backend), launch(_WITH_LORA[0], backend)
        share = stock["share"]
        figures[backend] = {
            "share_mb": round(share / 1e6),
            "stock_training_peak_mb": round(stock["training"] / 1e6),
            "lora_training_peak_mb": round(with_lora["training"] / 1e6),
        }
        for method in PLUGINS:
            run, baseline = launch(method, backend), with_lora if method in _WITH_LORA else stock
            figures[backend][method] = {
                "extra_copies_while_training": round((run["training"] - baseline["training"]) / share, 2),
                "temporaries_in_update_mb": round(run["rise_in_update"] / 1e6, 1),
                "extra_copies_at_peak_of_setup": round((run["setup"] - run["before_setup"]) / share, 2),
                "setup_peak_mb": round(run["setup"] / 1e6),
            }
        print(backend, json.dumps(figures[backend], indent=1), flush=True)
    record.save(record.RESULTS / "memory_overhead.json", **figures)


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    else:
        main()
