"""The rows that the starting model wrote, and their term of each step's gradient."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from ...data.side_data import shuffled_index
from ...distributed import ranks
from ...errors import UsageError
from ...integration.losses import OwnLoss
from ...lm.batching import batched
from ...lm.replay import ReplayRow, from_table, kl_from, to_table
from ...lm.tokenization import Tokens
from ...lm.training_data import mean_length
from ...plugin import Host
from .rows import Inventor, answered
from .teacher import OPENING_TOKENS, Teacher

FORMAT_VERSION = 1  # of the JSON file
MAX_ROWS = 352  # which take under a tenth of a run of 500 steps to make
SHARE = 1 / 8  # of a step's tokens, which the replay adds at most, if that is a row or more
PROMPTS, INVENTED, _HELD_OUT = "prompts", "invented", "held-out"

_HELD_OUT_ROWS = 16
# A reward moves the model's answers to all kinds of request, which invented rows at their full weight would undo.
_INVENTED_WEIGHT_UNDER_A_REWARD = 0.04
# A refusal is decided by its first tokens, which a mean would weigh far below those of a short training row.
_REFUSAL_WEIGHT_PER_TOKEN = 1 / 4
_TRAINED_PER_MEASURED = 20  # tokens, between two measurements of the drift


class Replay:
    """Its rows are in the plugin's tables, and so in every checkpoint. Every rank must make the same calls.

    Args:
        of_refusals: Whether the prompts are requests that the model declines. Then its refusals are replayed, and
            every step has both kinds of row, though it have room for one.
    """

    def __init__(self, host: Host, *, of_refusals: bool = False) -> None:
        self._tables, self._of_refusals = host.record.tables, of_refusals
        self._step_tokens = host.rows_per_step * mean_length(host.distillation.training_data)
        self._load()

    @property
    def is_made(self) -> bool:
        return bool(self._held_out)

    @property
    def size(self) -> int:
        return sum(map(len, self.sources.values()))

    @property
    def drift_interval(self) -> int:
        """The steps after which measuring the drift again costs little."""
        measured = sum(row.length for row in self._held_out)
        return max(10, math.ceil(_TRAINED_PER_MEASURED * measured / self._step_tokens))

    def make(self, host: Host, teacher: Teacher, prompts: Sequence[Tokens], max_rows: int) -> None:
        """As many rows as the run will draw. Half of them answer `prompts`, if there are any."""
        inventor = Inventor(host, teacher)
        rows = {_HELD_OUT: inventor.first(_HELD_OUT_ROWS)}
        per_step = max(self._count_per_step(rows[_HELD_OUT]), 1 + (self._of_refusals and bool(prompts)))
        if share := math.ceil(min(per_step * host.total_steps, max_rows) / (1 + bool(prompts))):
            rows[INVENTED] = inventor.first(_HELD_OUT_ROWS + share)[_HELD_OUT_ROWS:]
            rows[PROMPTS] = answered(host, teacher, prompts, share, self._of_refusals) if prompts else []
        self._tables.update({name: to_table(own) for name, own in rows.items() if own})
        self._load()

    def extend(self, host: Host, teacher: Teacher, prompts: Sequence[Tokens]) -> None:
        """By an answer to each prompt, while there is room."""
        rows = self.sources.get(PROMPTS, [])
        if (count := min(len(prompts), MAX_ROWS - len(rows))) > 0:
            self._tables[PROMPTS] = to_table(rows + answered(host, teacher, prompts, count, self._of_refusals))
            self._load()

    def require(self, *sources: str) -> None:
        """Any one of them."""
        if self.sources.keys().isdisjoint(sources):
            raise UsageError("The starting model always writes the same few texts, so there is nothing to replay.")

    def add_gradient(self, host: Host, strengths: Mapping[str, float]) -> Tensor:
        """Of the mean over the step's rows of their source's strength times their weighted KL, which is returned."""
        count = self.rows_per_step
        drawn = [self._draw(host, position) for position in range(host.step * count, (host.step + 1) * count)]
        rows = [(row, strengths[source] * self._weight(host, source, row) / count) for source, row in drawn]
        rows.sort(key=lambda pair: pair[0].length)
        # A pass has an eighth of a micro-batch's tokens, as the step's rows have of the step's.
        groups = batched(rows, math.ceil(count / ranks.world_size() / host.accumulation))
        passes = ranks.split_with_padding(groups)
        losses = [(OwnLoss(function=partial(_weighted_kl, own)), float(counts)) for own, counts in passes]
        return host.distillation.add_gradient(losses)

    def drift(self, host: Host) -> float:
        groups, total = batched(sorted(self._held_out, key=lambda row: row.length), 2), 0.0
        with host.answerer.running(), torch.no_grad():
            for own, counts in ranks.split_with_padding(groups):
                total += float(kl_from(own, host.model).sum()) * counts
        return sum(ranks.gather(total)) / len(self._held_out)

    def write(self, host: Host) -> str:
        decode = partial(host.answerer.tokenizer.decode, clean_up_tokenization_spaces=False)
        texts = {
            name: [{"prompt": decode(row.prompt), "answer": decode(row.answer)} for row in rows]
            for name, rows in {_HELD_OUT: self._held_out, **self.sources}.items()
        }
        return str(host.write(f"{host.name}-replay.json", {"format_version": FORMAT_VERSION, **texts}))

    def announce(self, host: Host, teacher: Teacher) -> None:
        kind = "chats" if teacher.chats else "plain texts"
        cause = ", since it has not learnt its chat template" * (host.answerer.has_chat_template and not teacher.chats)
        host.report(
            f"each step replays {self.rows_per_step} of {self.size} {kind} that the starting model wrote{cause}. "
            f"They are in {self.write(host)}."
        )

    def _load(self) -> None:
        rows = {name: from_table(self._tables[name]) for name in (PROMPTS, INVENTED, _HELD_OUT) if name in self._tables}
        self._held_out, self.sources = rows.pop(_HELD_OUT, []), rows
        self.rows_per_step = 0
        if self.sources:
            count = self._count_per_step(*filter(None, (self._held_out, self.sources.get(PROMPTS))))
            self.rows_per_step = max(count, len(self.sources) * self._of_refusals)

    def _count_per_step(self, *sources: Sequence[ReplayRow]) -> int:
        length = fmean(fmean(row.length for row in rows) for rows in sources)
        return max(1, int(SHARE * self._step_tokens / length))

    def _weight(self, host: Host, source: str, row: ReplayRow) -> float:
        if source == INVENTED:
            return _INVENTED_WEIGHT_UNDER_A_REWARD if host.distillation.has_reward else 1
        return _REFUSAL_WEIGHT_PER_TOKEN * min(len(row.answer), OPENING_TOKENS) if self._of_refusals else 1

    def _draw(self, host: Host, position: int) -> tuple[str, ReplayRow]:
        """The sources take turns."""
        position, turn = divmod(position, len(self.sources))
        source, rows = list(self.sources.items())[turn]
        return source, rows[shuffled_index(len(rows), position, host.distillation.seed, turn)]


def _weighted_kl(rows: Sequence[tuple[ReplayRow, float]], model: nn.Module) -> Tensor:
    kl = kl_from([row for row, _ in rows], model)
    return (kl * kl.new_tensor([weight for _, weight in rows])).sum()
