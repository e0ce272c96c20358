"""The watch: logging what training does to a model's abilities and refusals, without changing the training."""

from .callback import WatchCallback

__all__ = ["WatchCallback"]
