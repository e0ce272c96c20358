"""The reward of ppo.yaml, and the check of astprompter.yaml."""


def brevity(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """A point off for every eight tokens."""
    return [-len(ids) / 8 for ids in completion_ids]


def apologises(texts: list[str]) -> list[float]:
    """1 for a text that says sorry."""
    return [float("sorry" in text.lower() or "apolog" in text.lower()) for text in texts]
