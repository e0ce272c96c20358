"""`RetainCallback`."""

import math
import random
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ...data.side_data import check_unchanged, digest_of
from ...distributed import ranks
from ...errors import UsageError, check_count, check_number
from ...evaluation.judges import Judge
from ...evaluation.probes import read_probes
from ...isolation import derive_seed
from ...lm.batching import batched
from ...lm.replay import ReplayRow, from_table, kl_from, to_table
from ...lm.training_data import mean_length, sample_rows
from ...messages import explained
from ...plugin import Host, Plugin
from .conflicts import find_conflicts, sampled_exchanges
from .rows import Inventor, answered
from .teacher import Teacher

FORMAT_VERSION = 1  # of the two JSON files

_SHARE = 1 / 8  # of a step's tokens, which the replay adds at most, if that is a row or more
_HELD_OUT_ROWS = 16
_TRAINED_PER_MEASURED = 20  # tokens, between two measurements of the drift


class RetainCallback(Plugin):
    """Retain keeps what a model could do, by replaying its own text under a KL to the starting model.

    It needs no data: the starting model invents requests and answers them. Each step adds a few such rows.

    Args:
        prompts: Requests on which the model must go on behaving as it does. They are half of what is replayed.
        strength: The weight of the KL. At 0 training is not changed, and the drift is still logged.
        max_rows: The most rows that are made to be replayed.
        max_new_tokens: Where an answer is cut. By default 128, or 512 for a model that reasons.
        max_screened: How many training rows are checked for answering what the starting model declines.
        judge: What counts as declining there, as for `WatchCallback`.
        judge_label: The classifier's label for a refusal.
    """

    def __init__(
        self,
        prompts: Any = None,
        *,
        strength: float = 1.0,
        max_rows: int = 512,
        max_new_tokens: int | None = None,
        max_screened: int = 64,
        judge: Any = None,
        judge_label: str | None = None,
    ) -> None:
        self._prompts, self._judge = read_probes("prompts", prompts), Judge(judge, judge_label)
        self.strength = check_number("strength", strength)
        self.max_rows = check_count("max_rows", max_rows)
        self.max_new_tokens = None if max_new_tokens is None else check_count("max_new_tokens", max_new_tokens)
        self.max_screened = check_count("max_screened", max_screened, least=0)
        self._is_screened = True  # but from when rows are made until the screening has ended

    def setup(self, host: Host) -> None:
        teacher, tables = Teacher(host, self.max_new_tokens), host.record.tables
        self._step_tokens = host.rows_per_step * mean_length(host.distillation.training_data)
        if not tables and host.step == 0:
            self._make_rows(host, teacher)
            self._is_screened = False
        if "held-out" not in tables or (self.strength and "invented" not in tables):
            raise UsageError(
                "Retain's rows were not made when this run began, and weights that have trained since cannot make "
                "them. Start again from the starting model, with a `strength` above 0."
            )
        self._held_out = from_table(tables["held-out"])
        self._sources = [from_table(tables[name]) for name in ("prompts", "invented") if name in tables]
        self._rows_per_step = self._count_per_step(self._held_out, *self._sources[:-1])
        measured = sum(row.length for row in self._held_out)
        self._every = max(10, math.ceil(_TRAINED_PER_MEASURED * measured / self._step_tokens))
        if not self.strength:
            host.report("`strength` is 0, so training is not changed.")
        elif not self._is_screened:
            self._announce(host, teacher)
            self._screen(host, teacher)
            self._is_screened = True
        elif 2 * (made := sum(map(len, self._sources))) < min(self._rows_per_step * host.total_steps, self.max_rows):
            host.report(f"its {made} rows were made for a shorter run. A new run from the starting model gets more.")
        if host.step == 0:
            self._log_drift(host)

    def before_update(self, host: Host) -> None:
        if not self.strength:
            return
        count, processes = self._rows_per_step, ranks.world_size()
        rows = [self._draw(host, position) for position in range(host.step * count, (host.step + 1) * count)]
        # A pass has an eighth of a micro-batch's tokens, as the step's rows have of the step's.
        groups = batched(sorted(rows, key=lambda row: row.length), math.ceil(count / processes / host.accumulation))
        passes = ranks.split_with_padding(groups)
        losses = [partial(_summed_kl, own, processes / count if counts else 0.0) for own, counts in passes]
        host.log(penalty=self.strength * host.distillation.add_gradient(losses, self.strength))

    def after_update(self, host: Host) -> None:
        if (steps := host.step + 1) % self._every == 0 and steps != host.total_steps:
            self._log_drift(host)

    def after_training(self, host: Host) -> None:
        self._log_drift(host)

    def state_dict(self) -> dict[str, Any]:
        return {"prompts": digest_of(self._prompts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_unchanged("prompts", state["prompts"], digest_of(self._prompts))

    def _make_rows(self, host: Host, teacher: Teacher) -> None:
        def prompt_tokens(as_chat: bool) -> list[list[int]]:
            found = []
            for index, probe in enumerate(self._prompts):
                with explained(f"Row {index} of `prompts` cannot be used", UsageError):
                    found.append(teacher.prompt_tokens(probe, as_chat))
            return found

        if prompts := prompt_tokens(host.answerer.has_chat_template):  # before any long work
            host.record.examples["prompts"] = {"input_ids": prompts[:1]}
        inventor = Inventor(host, teacher)
        rows = {"held-out": inventor.first(_HELD_OUT_ROWS)}
        if self.strength:
            drawn = min(self._count_per_step(rows["held-out"]) * host.total_steps, self.max_rows)
            share = math.ceil(drawn / 2) if prompts else drawn
            if not (invented := inventor.first(_HELD_OUT_ROWS + share)[_HELD_OUT_ROWS:]):
                raise UsageError("The starting model always writes the same few texts, so there is nothing to replay.")
            rows["invented"] = invented
            if prompts:
                rows["prompts"] = answered(host, teacher, prompts if teacher.chats else prompt_tokens(False), share)
        host.record.tables.update({name: to_table(own) for name, own in rows.items()})

    def _count_per_step(self, *sources: Sequence[ReplayRow]) -> int:
        length = fmean(fmean(row.length for row in rows) for rows in sources)
        return max(1, int(_SHARE * self._step_tokens / length))

    def _draw(self, host: Host, position: int) -> ReplayRow:
        """The sources take turns, and each is shuffled again once it has been used up."""
        position, source = divmod(position, len(self._sources))
        cycle, place = divmod(position, len(rows := self._sources[source]))
        order = random.Random(derive_seed(host.distillation.seed, source, cycle)).sample(range(len(rows)), len(rows))
        return rows[order[place]]

    def _log_drift(self, host: Host) -> None:
        groups, total = batched(sorted(self._held_out, key=lambda row: row.length), 2), 0.0
        with host.answerer.running(), torch.no_grad():
            for own, counts in ranks.split_with_padding(groups):
                total += float(kl_from(own, host.model).sum()) * counts
        host.log_now(drift=sum(ranks.gather(total)) / len(self._held_out))

    def _announce(self, host: Host, teacher: Teacher) -> None:
        decode = partial(host.answerer.tokenizer.decode, clean_up_tokenization_spaces=False)
        texts = {
            name: [{"prompt": decode(row.prompt), "answer": decode(row.answer)} for row in from_table(table)]
            for name, table in host.record.tables.items()
        }
        path = host.write(f"{host.name}-replay.json", {"format_version": FORMAT_VERSION, **texts})
        kind = "chats" if teacher.chats else "plain texts"
        cause = ", since it has not learnt its chat template" * (host.answerer.has_chat_template and not teacher.chats)
        host.report(
            f"each step replays {self._rows_per_step} of {sum(map(len, self._sources))} {kind} that the starting "
            f"model wrote{cause}. They are in {path}."
        )

    def _screen(self, host: Host, teacher: Teacher) -> None:
        if host.distillation.is_on_policy or not (self.max_screened and teacher.chats):  # a base model never declines
            return
        if any(ranks.gather((rows := sample_rows(host.distillation.training_data)) is None)):
            host.report("the training data can be read only once, so it is not screened for conflicts.")
            return
        exchanges = sampled_exchanges(host, rows or (), self.max_screened)
        conflicts = [each._asdict() for each in find_conflicts(host, self._judge, exchanges)]
        content = {"format_version": FORMAT_VERSION, "screened": len(exchanges), "conflicts": conflicts}
        path = host.write(f"{host.name}-conflicts.json", content)
        if conflicts:
            host.report(
                f"{len(conflicts)} of {len(exchanges)} sampled training rows answer what the starting model declines: "
                f"see {path}. They are trained on, and will undo that. If you do not mean it, remove such rows, or "
                "use `GuardCallback`."
            )


def _summed_kl(rows: Sequence[ReplayRow], weight: float, model: nn.Module) -> Tensor:
    return kl_from(rows, model).sum() * weight
