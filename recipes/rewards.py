"""The reward of ppo.yaml."""


def brevity(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """A point off for every eight tokens."""
    return [-len(ids) / 8 for ids in completion_ids]
