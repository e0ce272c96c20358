"""The guard: fine-tuning under a floor on the refusal rate, by screening, replay and, at worst, a rollback."""

from .callback import GuardCallback

__all__ = ["GuardCallback"]
