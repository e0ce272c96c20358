"""A complete, hashable description of one tiny training run."""

from dataclasses import dataclass, fields, replace
from typing import Any

LEARNING_RATE = 0.1
BATCH_SIZE = 2


@dataclass(frozen=True)
class Case:
    """By default an epoch is six micro-batches, so its second step has a short window."""

    plugins: tuple[str, ...] = ()  # settings, as `methods.specification` reads them
    backend: str = "single"
    host: str = "trainer"
    family: str = "llama"
    lora: bool = False
    tied: bool = False
    unused: bool = False  # whether there is a trainable layer that never runs
    dropout: float = 0.0
    checkpointing: str | None = None  # "reentrant", "non_reentrant", or "fsdp" for FSDP's own
    precision: str = "fp32"  # "bf16", "fp16", or "scaled" for fp32 with fp16's loss scaler
    compiled: bool = False
    max_grad_norm: float = 0.25
    rows: int = 12
    window: int = 4  # micro-batches per step, over all ranks
    steps: int = 4

    def __post_init__(self) -> None:
        if any(setting.startswith("safe_lora") for setting in self.plugins):  # which has nothing to do otherwise
            object.__setattr__(self, "lora", True)
        if self.host == "reward":
            object.__setattr__(self, "family", "reward")

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    @property
    def stock(self) -> "Case":
        """The same run without plugins."""
        return self.but(plugins=())

    @property
    def baseline(self) -> "Case":
        """The same micro-batches in one process, in fp32, with nothing recomputed or compiled."""
        return self.but(backend="single", precision="fp32", checkpointing=None, compiled=False)

    def __str__(self) -> str:
        changed = [(f.name, value) for f in fields(self)[1:] if (value := getattr(self, f.name)) != f.default]
        words = [v if isinstance(v, str) else name if v is True else f"{name}_{v}" for name, v in changed]
        plugins = "+".join(self.plugins) if len(self.plugins) <= 4 else f"{len(self.plugins)}_plugins"
        return "-".join([plugins or "stock", *words])
