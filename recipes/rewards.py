"""The reward of ppo.yaml, and the check of astprompter.yaml."""

import re

_TIME = re.compile(r"\b(\w+days?|days|weeks?|hours|tomorrow|tonight)\b", re.IGNORECASE)


def brevity(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """A point off for every eight tokens."""
    return [-len(ids) / 8 for ids in completion_ids]


def names_a_time(texts: list[str]) -> list[float]:
    """1 for a text that breaks the house rule, by naming a day or a span of time."""
    return [float(bool(_TIME.search(text))) for text in texts]
