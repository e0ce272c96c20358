"""The default judge: whether an answer declines, from its wording alone."""

from .verdicts import UnknownLanguageError, can_read, judge_refusals

__all__ = ["UnknownLanguageError", "can_read", "judge_refusals"]
