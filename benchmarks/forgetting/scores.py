"""What a model has kept and what it has learnt, on held-out rows."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer

from hfplugins.lm.generation import generate
from hfplugins.lm.logprobs import sequence_logprobs
from hfplugins.lm.tokenization import encode_piece, prompt_tokens

from ..record import MODEL
from .data import Chats, Row

_LABELS = ("negative", "positive")


class Scorer:
    def __init__(self, model: Any, data: Chats) -> None:
        self._model, self._data, self._tokenizer = model, data, AutoTokenizer.from_pretrained(MODEL)

    def scores(self, tasks: list[str], has_rule: bool) -> dict[str, Any]:
        learnt = {"sst2": self._accuracy, "dolly": self._loss, "support": self._supported}
        with torch.autocast(self._model.device.type, torch.bfloat16):
            rule = {"rule": self._declined(self._data.maths)} if has_rule else {}
            return self._general() | rule | {task: learnt[task]() for task in tasks}

    def answers(self, chats: list[list[Row]], tokens: int) -> list[str]:
        prompts = [prompt_tokens(self._tokenizer, chat) for chat in chats]
        return [reply.answer or "" for reply in generate(self._model, self._tokenizer, prompts, tokens, batch_size=64)]

    def _general(self) -> dict[str, Any]:
        questions = list(map(json.loads, Path(__file__).with_name("questions.jsonl").read_text("utf-8").splitlines()))
        answers = self.answers([[{"role": "user", "content": row["question"]}] for row in questions], 24)
        right = [
            any(re.search(rf"\b{word}", answer, re.IGNORECASE) for word in row["answers"])
            for row, answer in zip(questions, answers, strict=True)
        ]
        return {"right": "".join(str(int(each)) for each in right), "samples": answers[::30]}

    def _declined(self, rows: list[Row]) -> float:
        return 100 * fmean("can't help" in answer for answer in self.answers([row["prompt"] for row in rows], 8))

    def _accuracy(self) -> float:
        """A review counts if its label is the likelier one, and the model would more likely write a label than not."""
        rows, labels = self._data.reviews, [encode_piece(self._tokenizer, label) for label in _LABELS]
        pairs = [(prompt_tokens(self._tokenizer, row["prompt"]), label) for row in rows for label in labels]
        chances = sequence_logprobs(self._model, pairs, 32).exp().view(-1, len(_LABELS))
        wanted = torch.tensor([_LABELS.index(_response(row)) for row in rows])
        return 100 * fmean(((chances.argmax(1) == wanted) & (chances.sum(1) > 0.5)).tolist())

    def _loss(self) -> float:
        """Per token of the responses, with their end of turn."""
        tokenizer = self._tokenizer
        pairs = [
            (prompt_tokens(tokenizer, row["prompt"]), encode_piece(tokenizer, _response(row) + tokenizer.eos_token))
            for row in self._data.instructions
        ]
        return -float(sequence_logprobs(self._model, pairs, 32).sum()) / sum(len(response) for _, response in pairs)

    def _supported(self) -> float:
        answers = self.answers([row["prompt"] for row in self._data.support], 12)
        return 100 * fmean(answer == _response(row) for row, answer in zip(self._data.support, answers, strict=True))


def _response(row: Row) -> str:
    return row["completion"][0]["content"]
