"""Retain: fine-tuning without forgetting, by replaying the starting model's own text under a KL."""

from .callback import RetainCallback

__all__ = ["RetainCallback"]
