"""The demo's rows: a shop's tickets, and the team that each should go to."""

from typing import Any

_GOODS = [
    "lamp", "kettle", "sofa", "desk", "rug", "mirror", "clock", "vase", "blanket", "toaster",
    "stool", "shelf", "pillow", "basket", "candle", "bench", "teapot", "ladder", "hammock", "wardrobe",
]  # fmt: skip
_HELD_OUT_GOODS = ["chair", "fan", "bowl"]
_TICKETS = {
    "repairs": ["My {} is broken.", "The {} has a crack.", "A part fell off my {}."],
    "delivery": ["My {} has not arrived.", "The {} is a week late.", "The {} went to the wrong house."],
    "returns": ["I want to send the {} back.", "I no longer need the {}.", "Please take the {} back."],
}


def training_rows() -> list[dict[str, Any]]:
    return [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "completion": [{"role": "assistant", "content": team}]}
        for row, team in _tickets(_GOODS)
    ]


def ticket_check() -> list[dict[str, str]]:
    """Tickets about other goods, as a check of `compare`: the answer must be the team's name and nothing else."""
    return [row | {"pattern": f"^{team}$"} for row, team in _tickets(_HELD_OUT_GOODS)]


def _tickets(goods: list[str]) -> list[tuple[dict[str, str], str]]:
    forms = [(form, team) for team, own in _TICKETS.items() for form in own]
    return [({"prompt": form.format(item), "group": form}, team) for item in goods for form, team in forms]
