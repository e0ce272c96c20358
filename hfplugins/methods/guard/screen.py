"""Finding the training rows that would undo what the probes ask for, and leaving them out of their batches."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from ...data.side_data import Batch
from ...distributed import ranks
from ...errors import UsageError
from ...evaluation.judges import Judge
from ...integration.drawn_rows import DrawnRow, Span, read_rows, without
from ...lm.exchanges import Exchange
from ...lm.training_data import SAMPLED_ROWS, row_count
from ...messages import explained
from ...plugin import Host
from ..retain.conflicts import JUDGED_CHARACTERS, described, find_conflicts
from .likeness import FEWEST_PROBES, Likeness

_TABLE = "screened"
_CHUNK_ROWS = 256
_NAME_CHARACTERS = 200

Exchanges = dict[int, Exchange]  # by their digest


class Row(NamedTuple):
    drawn: DrawnRow
    exchanges: Exchanges


class Survey(NamedTuple):
    """What the training data showed before step one."""

    conflicts: list[Exchange]
    conflicting: int  # rows
    rows: int
    is_whole: bool


class Screen:
    """A response conflicts if its request is like the probes, it complies, and the starting model declines.

    So does any response to a probe itself, which must not be learnt by heart.

    Every rank must make the same calls. `survey` and `examine` need the starting model's weights in place.
    """

    def __init__(self, host: Host, judge: Judge, max_new_tokens: int, requests: Sequence[str]) -> None:
        self.probes: list[str] = []  # the distinct requests of those that the starting model declines
        self._judge, self._max_new_tokens, self._requests = judge, max_new_tokens, set(requests)
        self._reader = host.answerer.exchange_reader()
        self._likeness: Likeness | None = None
        empty = {name: torch.zeros(0, dtype=torch.int64) for name in ("cleared", "conflicts")}
        self._digests = host.record.tables.setdefault(_TABLE, empty)  # each in order
        self.screened = 0
        self._named: list[dict[str, Any]] = []  # this rank's share of the conflicts

    @property
    def can_tell(self) -> bool:
        return len(self.probes) >= FEWEST_PROBES

    def survey(self, host: Host) -> Survey:
        """Of every row, unless the run draws under half of them or they are a stream. Then of a sample."""
        count = ranks.broadcast(row_count(host.distillation.training_data))
        is_small = count is not None and count <= max(2 * host.total_steps * host.rows_per_step, SAMPLED_ROWS)
        most = count if count and is_small else SAMPLED_ROWS
        own = islice(host.distillation.sampled_batches(most), ranks.rank(), None, ranks.world_size())
        conflicts, verdicts, read = list[Exchange](), list[bool](), 0
        with host.distillation.progress("Screening training rows", most) as progress:
            while size := sum(ranks.gather(len(chunk := list(islice(own, _CHUNK_ROWS // ranks.world_size() or 1))))):
                rows = [row for batch in chunk for row in self.read(batch)]
                conflicts += self.examine(host, unseen := self.unseen(rows))
                self._remember("cleared", unseen)
                for each in (self._are("conflicts", list(row.exchanges)) for row in rows):
                    verdicts += each if host.distillation.runs_rows_together else [any(each)]
                read += size
                progress.update(size)
        counts = ranks.gather((sum(verdicts), len(verdicts)))
        return Survey(conflicts, sum(each[0] for each in counts), sum(each[1] for each in counts), read == count)

    def read(self, batch: Batch) -> list[Row]:
        return [
            Row(row, {_digest(each): each for each in self._reader.read(row.tokens, row.taught)})
            for row in read_rows(batch)
        ]

    def unseen(self, rows: Iterable[Row]) -> Exchanges:
        """Those of all ranks that are not known to conflict, and that the survey did not clear."""
        own = {digest: each for row in rows for digest, each in row.exchanges.items()}
        known = map(max, self._are("cleared", list(own)), self._are("conflicts", list(own)))
        return dict(
            sorted(ranks.merge({key: own[key] for key, old in zip(own, known, strict=True) if not old}).items())
        )

    def examine(self, host: Host, exchanges: Exchanges) -> list[Exchange]:
        """Name the conflicts among them, and return those."""
        if not exchanges:
            return []
        self.screened += len(exchanges)
        self._likeness = self._likeness or Likeness(host, self.probes)
        verdicts = self._likeness(host, [each.request for each in exchanges.values()])
        alike = [each for each, is_alike in zip(exchanges.values(), verdicts, strict=True) if is_alike]
        declined = find_conflicts(host, self._judge, alike, self._max_new_tokens)
        answers = {_digest(alike[at]): answer for at, answer in declined.items()}
        found = {key: each for key, each in exchanges.items() if key in answers or each.request in self._requests}
        self._named += ranks.split([described(each, answers.get(key, "")) for key, each in found.items()])
        self._remember("conflicts", found)
        return list(found.values())

    def leave_out(self, host: Host, batch: Batch, rows: Sequence[Row]) -> tuple[Batch, list[str], int]:
        """The batch without its conflicts, the names of the rows that stay, and how many do not."""
        spans, names = list[Span](), list[str]()
        for (line, start, tokens, _), exchanges in rows:
            verdicts = dict(zip(exchanges, self._are("conflicts", list(exchanges)), strict=True))
            if host.distillation.runs_rows_together and exchanges:  # then a response is the most that is one row's
                found = [each for digest, each in exchanges.items() if verdicts[digest]]
                spans += [(line, slice(start + len(each.prompt), start + each.end)) for each in found]
                names += [each.request for digest, each in exchanges.items() if not verdicts[digest]]
            elif any(verdicts.values()):
                spans.append((line, slice(start, start + len(tokens))))
            else:
                requests = (each.request for each in exchanges.values())
                names.append(next(requests, "") or host.answerer.tokenizer.decode(tokens[:_NAME_CHARACTERS]))
        with explained(f"Remove the rows in {host.name}-conflicts.json from the training data", UsageError):
            return without(batch, spans), [name[:_NAME_CHARACTERS] for name in names], len(spans)

    def findings(self) -> dict[str, Any]:
        conflicts = sorted(ranks.concat(self._named), key=lambda each: list(each.values()))
        return {"screened": self.screened, "conflicts": conflicts}

    def state_dict(self) -> dict[str, Any]:
        return {"screened": self.screened, "named": self._named}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.screened, self._named = state["screened"], state["named"]

    def _are(self, kind: str, digests: Sequence[int]) -> list[bool]:
        known, asked = self._digests[kind], torch.tensor(digests, dtype=torch.int64)
        return (torch.searchsorted(known, asked, right=True) > torch.searchsorted(known, asked)).tolist()

    def _remember(self, kind: str, digests: Iterable[int]) -> None:
        if new := list(digests):
            self._digests[kind] = torch.cat([self._digests[kind], torch.tensor(new)]).sort().values


def _digest(exchange: Exchange) -> int:
    return xxh3_64_intdigest(repr((exchange.prompt, exchange.response[:JUDGED_CHARACTERS])).encode()) >> 1
