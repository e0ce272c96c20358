"""`Run`: all that a report says of one output folder, and the table of several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...checkpoints.listing import list_checkpoints
from ...errors import UsageError
from .history import STATE, History, read_history
from .quantities import QUANTITIES
from .result import Result, counted
from .results import READERS
from .results.context_tuning import task_folders

_MOST_IN_A_CELL = 300  # characters


@dataclass(frozen=True)
class Run:
    name: str
    history: History | None
    results: list[Result]  # the headline first
    weights: str  # which were saved, and where

    @property
    def details(self) -> list[str]:
        """The paragraphs that follow the headline."""
        return list(filter(None, (" ".join(result.sentence for result in self.results[1:]), self.weights)))

    def rows(self, results: Iterable[Result]) -> dict[str, str]:
        rows = {title: text for result in results for title, text in result.rows.items()}
        if history := self.history:
            rows["Steps"] = f"{history.kept} kept of " * (history.kept != history.steps) + str(history.steps)
            rows |= {each.title: each.ends(history) for each in QUANTITIES if each.in_table}
        return rows


def read_run(name: str) -> Run:
    """`name` is a run's folder, one of its checkpoints, or a trainer's state file."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{name} does not exist (the working directory is {Path.cwd()}).")
    folder, history = path.parent if path.is_file() else path, read_history(path)
    tasks = [] if history else task_folders(folder)
    if len(tasks) == 1:
        folder, history = tasks[0], read_history(tasks[0])
    results = [_dated(result, history) for read in READERS for result in read(folder, history)]
    if not results:
        if history is None:
            raise UsageError(
                f"{path} has no {STATE}, nor a checkpoint with one, nor a trainer's result. Name a run's `output_dir`. "
                "A script without a plugin writes that file with `trainer.save_state()`."
            )
        steps = counted(history.steps, "step")
        results = [Result(f"The run logged no figure to judge it by in its {steps}. Lower `logging_steps`.", "unsure")]
    results.sort(key=lambda result: (result.minor, result.tone != "bad"))
    if len(tasks) > 1:
        saved = sum(bool(_kind_of_weights(each)) for each in tasks)
        return Run(
            name,
            history,
            results,
            f"{saved} of the {len(tasks)} runs saved an adapter, each in its folder under {folder}.",
        )
    return Run(name, history, results, _weights(folder, history))


def summary(runs: Sequence[Run], *, but_sections: bool = False) -> list[list[str]]:
    """The table, with a column for each run. `but_sections` leaves out what a section of the page has."""
    columns = [run.rows(each for each in run.results if not (but_sections and each.section)) for run in runs]
    logged = ["Steps", *(each.title for each in QUANTITIES)]
    titles = dict.fromkeys([*(title for column in columns for title in column if title not in logged), *logged])
    rows = [[title, *(_shortened(column.get(title, "")) for column in columns)] for title in titles]
    return [["Figure", *(run.name for run in runs)], *(row for row in rows if any(row[1:]))]


def _shortened(text: str) -> str:
    return text[:_MOST_IN_A_CELL] + "…" * (len(text) > _MOST_IN_A_CELL)


def _dated(result: Result, history: History | None) -> Result:
    """A result stays in the folder when training goes on."""
    if history is None or result.step in (None, history.kept):
        return result
    return replace(result, sentence=f"{result.sentence} That is of step {result.step}, not of step {history.kept}.")


def _kind_of_weights(folder: Path) -> str | None:
    kinds = {"adapter_model.*": "adapter", "model*.safetensors": "model", "pytorch_model*.bin": "model"}
    return next((kind for pattern, kind in kinds.items() if any(folder.glob(pattern))), None)


def _weights(folder: Path, history: History | None) -> str:
    kind = _kind_of_weights(history.folder if history else folder)
    if history is None:
        return f"{folder} holds no log of training, " + (
            f"so its {kind}'s step is unknown." if kind else "and no weights."
        )
    if history.only_sampled:
        return "The search did not train its agent."
    which = f"step {history.kept}" + (f" of the {history.steps} taken" if history.kept != history.steps else "")
    if kind:
        text = f"The {kind} saved in {history.folder} has the weights of {which}."
    else:
        text = f"No weights are saved in {history.folder} itself. The run ended on those of {which}."
        text += "".join(f" Its newest checkpoint is {each.name}." for each in list_checkpoints(history.folder)[:1])
    if history.best is not None and _kind_of_weights(folder / "best"):
        text += f" {folder / 'best'} has those of step {history.best}, which had the best reward."
    if history.folder.name.startswith("checkpoint-") and history.steps < history.planned:
        text += f" The run had {counted(history.planned - history.steps, 'step')} to go."
    return text
