"""Patient records as tokens. A measurement is its code, with the decile of its value beside it."""

import bisect
import json
import random
from collections import defaultdict
from datetime import date
from pathlib import Path
from statistics import quantiles
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

PROMPT_TOKENS = 4  # a start token, the decade, the age and the sex
DECILES = 10  # value ids are 1 to 10, and 0 stands for none
_GAPS = {7: "[days]", 31: "[weeks]", 366: "[months]", 10**6: "[years]"}


class Records:
    """Reads JSON Lines of `sex`, `birth_date` and `events`, each with a `time`, a `code` and perhaps a `value`."""

    def __init__(self, folder: Path) -> None:
        rows = [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]
        self.patients = [row for row in rows if row.get("events")]
        if not self.patients:
            raise SystemExit(f"No .jsonl file in {folder} has patients with `events`.")
        events = [event for patient in self.patients for event in patient["events"]]
        measured = defaultdict(list)
        for event in events:
            if "value" in event:
                measured[event["code"]].append(event["value"])
        self._cuts = {code: quantiles(values * 2, n=DECILES) for code, values in measured.items()}

        codes = sorted({event["code"] for event in events})
        prompts = {word for patient in self.patients for event in patient["events"] for word in _prompt(patient, event)}
        self.ids = {word: i for i, word in enumerate([*codes, "[pad]", "[end]", *_GAPS.values(), *sorted(prompts)])}
        self.code_count = len(codes)  # codes are the first ids
        self.is_measurement = torch.tensor([word in measured for word in self.ids])
        self.all_codes = torch.tensor([self.ids[event["code"]] for event in events])

    def tokenizer(self) -> PreTrainedTokenizerFast:
        words = Tokenizer(models.WordLevel(self.ids, unk_token="[pad]"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]", eos_token="[end]")

    def window(self, rng: random.Random, length: int) -> tuple[Tensor, Tensor]:
        """The token and value ids of a random patient, from a random day of their record on."""
        patient = rng.choice(self.patients)
        day = rng.choice(patient["events"])["time"]
        events = [event for event in patient["events"] if event["time"] >= day][:length]
        pairs = [(word, 0) for word in _prompt(patient, events[0])]
        for event in events:
            if gap := (date.fromisoformat(event["time"]) - date.fromisoformat(day)).days:
                pairs.append((next(word for limit, word in _GAPS.items() if gap < limit), 0))
            day, code = event["time"], event["code"]
            pairs.append((code, 1 + bisect.bisect(self._cuts[code], event["value"]) if "value" in event else 0))
        pairs = [*pairs, ("[end]", 0), *[("[pad]", 0)] * length][:length]
        return torch.tensor([self.ids[word] for word, _ in pairs]), torch.tensor([value for _, value in pairs])

    def frequencies(self, tokens: Tensor) -> Tensor:
        """Of the codes among `tokens`, each with half a count more, so that none is 0."""
        counts = tokens[tokens < self.code_count].bincount(minlength=self.code_count) + 0.5
        return counts / counts.sum()


def _prompt(patient: dict[str, Any], event: dict[str, Any]) -> list[str]:
    year = int(event["time"][:4])
    age = year - int(patient["birth_date"][:4])
    return ["[start]", f"year:{year // 10}0s", f"age:{age // 10}0s", f"sex:{patient['sex']}"]
