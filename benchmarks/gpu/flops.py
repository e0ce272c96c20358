"""The matrix arithmetic of a step with each method, over a plain step's. It needs no GPU, and is not a time.

The real shapes are shrunk 16 times in every dimension but the layers, which leaves the ratios as they are.
"""

import tempfile
from typing import Any

from datasets import disable_progress_bars
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

from hfplugins.integration import recomputation
from hfplugins.isolation import Patches

from .. import record
from .workload import SHAPES, Shape, build_trainer, plugins

METHODS = ("constrained_sft", "vaccine", "booster")


class Counter(TrainerCallback):
    def __init__(self) -> None:
        self.mode = FlopCounterMode(display=False)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.mode.__enter__()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.mode.__exit__(None, None, None)


def count(shape: Shape, method: str, *, has_room: bool = False) -> int:
    make, counter = plugins(shape)[method], Counter()
    with tempfile.TemporaryDirectory() as folder, Patches() as patches, sdpa_kernel(SDPBackend.MATH):
        patches.set(recomputation, "_room_test", lambda device: lambda: has_room)
        build_trainer(shape, 1, folder, [make(), counter] if make else [counter]).train()
    return counter.mode.get_total_flops()


def main() -> None:
    disable_progress_bars()
    figures = {}
    for name in ("1b", "8b-lora"):
        shape = SHAPES[name].shrunk(16)
        counts = {method: count(shape, method) for method in METHODS}
        counts["vaccine, with room"] = count(shape, "vaccine", has_room=True)
        plain = count(shape, "plain")
        figures[name] = {method: round(flops / plain, 3) for method, flops in counts.items()}
        print(name, figures[name], flush=True)
    record.save(record.RESULTS / "step_flops.json", **figures)


main()
