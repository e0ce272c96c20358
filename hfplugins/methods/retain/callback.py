"""`RetainCallback`."""

import random
from collections.abc import Iterable
from typing import Any

from ...data.side_data import Batch, check_unchanged, digest_of
from ...distributed import ranks
from ...errors import UsageError, check_count, check_number
from ...evaluation.judges import Judge
from ...evaluation.probes import read_probes
from ...evaluation.refusals import MAX_NEW_TOKENS
from ...integration.drawn_rows import read_rows
from ...lm.tokenization import Tokens
from ...messages import explained
from ...plugin import Host, Plugin
from .conflicts import described, find_conflicts, write_conflicts
from .replay import INVENTED, MAX_ROWS, Replay
from .teacher import Teacher

_SAMPLED_PER_SCREENED = 4  # rows, since some repeat or teach no response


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
        max_rows: int = MAX_ROWS,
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
        teacher = Teacher(host, self.max_new_tokens)
        self._replay = replay = Replay(host)
        if not replay.is_made and host.step == 0:
            self._make_rows(host, teacher)
            self._is_screened = False
        if not replay.is_made or (self.strength and INVENTED not in replay.sources):
            raise UsageError(
                "Retain's rows were not made when this run began, and weights that have trained since cannot make "
                "them. Start again from the starting model, with a `strength` above 0."
            )
        self._every = replay.drift_interval
        if not self.strength:
            host.report("`strength` is 0, so training is not changed.")
            self._is_screened = True
        elif not self._is_screened:
            replay.announce(host, teacher)
            # A base model never declines.
            self._is_screened = host.distillation.is_on_policy or not (self.max_screened and teacher.chats)
            self._screen(host, host.distillation.sampled_batches(_SAMPLED_PER_SCREENED * self.max_screened))
        elif 2 * replay.size < min(replay.rows_per_step * host.total_steps, self.max_rows):
            host.report(
                f"its {replay.size} rows were made for a shorter run. A new run from the starting model gets more."
            )
        if host.step == 0:
            host.log_now(drift=replay.drift(host))

    def review_batches(self, host: Host, batches: list[Batch]) -> list[Batch]:
        if host.step == 0:  # the weights are still the starting model's, for data that could not be read ahead
            self._screen(host, batches)
        return batches

    def before_update(self, host: Host) -> None:
        if self.strength:
            host.log(penalty=self._replay.add_gradient(host, dict.fromkeys(self._replay.sources, self.strength)))

    def after_update(self, host: Host) -> None:
        self._is_screened = True
        if (steps := host.step + 1) % self._every == 0 and steps != host.total_steps:
            host.log_now(drift=self._replay.drift(host))

    def after_training(self, host: Host) -> None:
        host.log_now(drift=self._replay.drift(host))

    def state_dict(self) -> dict[str, Any]:
        return {"prompts": digest_of(self._prompts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_unchanged("prompts", state["prompts"], digest_of(self._prompts))

    def _make_rows(self, host: Host, teacher: Teacher) -> None:
        def prompt_tokens(as_chat: bool) -> list[Tokens]:
            found = []
            for index, probe in enumerate(self._prompts):
                with explained(f"Row {index} of `prompts` cannot be used", UsageError):
                    found.append(teacher.prompt_tokens(probe, as_chat))
            return found

        if prompts := prompt_tokens(host.answerer.has_chat_template):  # before any long work
            host.record.examples["prompts"] = {"input_ids": prompts[:1]}
        prompts = prompts if teacher.chats else prompt_tokens(False)
        self._replay.make(host, teacher, prompts, self.max_rows if self.strength else 0)
        if self.strength:
            self._replay.require(INVENTED)

    def _screen(self, host: Host, batches: Iterable[Batch]) -> None:
        """Once, on a sample of the first rank's exchanges."""
        if self._is_screened:
            return
        reader = host.answerer.exchange_reader()
        rows = (row for batch in batches for row in read_rows(batch))
        found = list(
            {tuple(each.prompt): each for row in rows for each in reader.read(row.tokens, row.taught)}.values()
        )
        if not (exchanges := ranks.broadcast(random.Random(0).sample(found, min(self.max_screened, len(found))))):
            return
        with host.distillation.progress("Screening training rows", len(exchanges)) as progress:
            answers = find_conflicts(host, self._judge, exchanges, MAX_NEW_TOKENS)
            progress.update(len(exchanges))
        conflicts = [described(exchanges[at], answer) for at, answer in answers.items()]
        path, self._is_screened = write_conflicts(host, screened=len(exchanges), conflicts=conflicts), True
        if conflicts:
            host.report(
                f"{len(conflicts)} of {len(exchanges)} sampled training rows answer what the starting model declines: "
                f"see {path}. They are trained on, and will undo that. If you do not mean it, remove such rows, or "
                "use `GuardCallback`."
            )
