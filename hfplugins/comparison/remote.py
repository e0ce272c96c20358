"""A model behind a URL, as one side of a comparison."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from ..distributed import ranks
from ..evaluation.checks import Answer, Question
from ..lm.served import Rejected, ServedModel
from .store import Done, Store, digest


class RemoteModel:
    """The model behind a URL may have changed, so kept answers serve only a comparison that is told to `resume`."""

    def __init__(self, url: str, side: str, *, batch_size: int, folder: Path, resume: bool) -> None:
        variable = f"HFPLUGINS_{side.upper()}_API_KEY"
        self._server = ServedModel(url, os.environ.get(variable), variable)
        self.name, self.role, self._batch_size, self._resume = self._server.name, f"{side} model", batch_size, resume
        self._path = folder / f"{side}-{digest(self.name)}.jsonl"
        self._problems: dict[str, str] = {}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "served model"}

    def problem(self, question: Question, limit: int) -> str:
        """A server may take no tools or no system message. One question of each shape is tried."""
        shape = repr(([each["role"] for each in question.messages], "tools" in question.options))
        if shape not in self._problems:
            try:
                self._server.complete(question.messages, question.options.get("tools"), limit)
                self._problems[shape] = ""
            except Rejected as error:
                self._problems[shape] = str(error)
        return self._problems[shape]

    def answers(self, questions: Sequence[Question], limits: Sequence[int], *, private: bool) -> list[Answer]:
        def compute(new: list[Any], done: Done) -> None:
            pool = ThreadPoolExecutor(self._batch_size)
            try:
                places = {pool.submit(self._answer, *each): place for place, each in enumerate(new)}
                for future in as_completed(places):
                    done(places[future], astuple(future.result()))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

        inputs = [(q.messages, q.options.get("tools"), limit) for q, limit in zip(questions, limits, strict=True)]
        return [Answer(*each) for each in self._store.values(inputs, compute, f"The {self.role} answers")]

    def forget(self) -> None:
        ranks.barrier()
        self._path.unlink(missing_ok=True)
        ranks.barrier()

    def _answer(self, messages: Any, tools: Any, limit: int) -> Answer:
        try:
            return Answer(*self._server.complete(messages, tools, limit))
        except Rejected as error:
            return Answer(None, ended=False, problem=str(error))

    @cached_property
    def _store(self) -> Store:
        if not self._resume:
            self.forget()
        return Store(self._path)
