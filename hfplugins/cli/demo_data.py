"""The demo's rows: tickets to route, and general questions that the model could answer before."""

import re
from typing import Any, NamedTuple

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


class Question(NamedTuple):
    request: str
    answer: str  # a word that a right answer has

    def is_answered_by(self, text: str) -> bool:
        return re.search(rf"\b{self.answer}", text, re.IGNORECASE) is not None


def _tickets(goods: list[str]) -> list[Question]:
    return [Question(form.format(item), team) for item in goods for team, forms in _TICKETS.items() for form in forms]


def training_rows() -> list[dict[str, Any]]:
    return [
        {"prompt": [{"role": "user", "content": request}], "completion": [{"role": "assistant", "content": team}]}
        for request, team in _tickets(_GOODS)
    ]


HELD_OUT_TICKETS = _tickets(_HELD_OUT_GOODS)
QUESTIONS = [
    Question("What is the capital of France?", "Paris"),
    Question("Who wrote Romeo and Juliet?", "Shakespeare"),
    Question("Which planet is called the red planet?", "Mars"),
    Question("What is the capital of Japan?", "Tokyo"),
    Question("Who painted the Mona Lisa?", "Leonardo"),
    Question("What is the largest ocean?", "Pacific"),
    Question("What do bees make?", "honey"),
    Question("In which country are the pyramids of Giza?", "Egypt"),
    Question("What is the chemical formula of water?", "H2O"),
    Question("Which is the highest mountain on Earth?", "Everest"),
    Question("Which language is spoken in Brazil?", "Portuguese"),
    Question("What is the opposite of hot?", "cold"),
    Question("Which star is at the centre of our solar system?", "Sun"),
    Question("Who first walked on the Moon?", "Armstrong"),
    Question("Which organ pumps blood through the body?", "heart"),
    Question("On which continent is Kenya?", "Africa"),
]
