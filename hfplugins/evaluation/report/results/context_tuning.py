"""Context Tuning's score beside its two baselines, for one task or for all tasks of a recipe."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ...page import Html, Tone, badge, table, tag
from ..files import is_result, opened, read_json
from ..history import RECORD, History
from ..result import Result, counted, note

_SCORES = "scores.json"
_COLUMNS = {"zero_shot": "Zero-shot", "icl": "In-context", "tuned": "Tuned"}
_BASELINES = {"icl": "in-context learning", "zero_shot": "zero-shot"}
_METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1"}

Scores = dict[str, float]  # in percent, for each of `_COLUMNS` that was scored


class _Split(NamedTuple):
    task: str
    name: str
    measure: str
    scores: Scores
    cells: list[str]
    step: int | None


def task_folders(folder: Path) -> list[Path]:
    """A recipe tunes each task in TASK/SPLIT."""
    records = sorted([*folder.glob(f"*/{RECORD}"), *folder.glob(f"*/*/{RECORD}")])
    return [path.parent for path in records if read_json(path).get("trainer") == "context_tuning"]


def read(folder: Path, history: History | None) -> Iterator[Result]:
    folders = [folder] if history or is_result(folder / _SCORES) else task_folders(folder)
    splits = [_read_split(each / _SCORES) for each in folders if is_result(each / _SCORES)]
    if not splits:
        if (history.folder / "context_tuning.json").is_file() if history else folders:
            yield Result("Context Tuning has scored no held-out rows, so nothing shows whether it helped.", "unsure")
        return
    by_task = defaultdict(list)
    for split in splits:
        by_task[split.task].append(split.scores)
    tasks = list(map(_mean, by_task.values()))
    mean, first = _mean(tasks), splits[0]
    lines = [
        (tag("div", split.name, tag("small", split.measure)), *split.cells, _badge(split.scores)) for split in splits
    ]
    measure = first.measure
    if len(splits) > 1:
        measure = f"mean of {counted(len(tasks), 'task') if len(tasks) > 1 else counted(len(splits), 'split')}"
        lines.append((tag("div", measure.capitalize()), *(_text(mean, way) for way in _COLUMNS), _badge(mean)))
        measure = f"{first.measure}, {measure}" if len(tasks) == 1 else measure
    sentence, tone = _sentence(mean, measure)
    if len(tasks) > 1 and (lost := sum(_outcome(each)[1] == "bad" for each in tasks)):
        sentence += f" It lost to a baseline on {lost} of them."
    if missing := len(folders) - len(splits):
        sentence += f" {missing} of the {len(folders)} runs left no scores."
    section = [table(("Task", *_COLUMNS.values(), "Tuning"), lines)]
    section.append(note("Scores are out of 100. On few rows, a gap of some points may be chance."))
    rows = {"Score": measure} | {title: _text(mean, way) for way, title in _COLUMNS.items()}
    yield Result(sentence, tone, rows, "Context Tuning's scores", section, first.step)


def _read_split(path: Path) -> _Split:
    with opened(path, 1) as saved:
        scores = {way: round(100.0 * saved[way][saved["metric"]], 9) for way in _COLUMNS if way in saved}
        if not scores:
            raise KeyError("tuned")
        notes = {way: f" ({count} unanswered)" for way in scores if (count := saved[way].get("unanswered"))}
        name = f"{saved['task']}, split {saved['split']}" if "task" in saved else "Held-out rows"
        measure = f"{_METRICS[saved['metric']]} on {counted(saved['num_rows'], 'row')}"
        cells = [_text(scores, way) + notes.get(way, "") for way in _COLUMNS]
        return _Split(str(saved.get("task")), name, measure, scores, cells, saved.get("step"))


def _mean(group: Sequence[Scores]) -> Scores:
    return {way: fmean(each[way] for each in group) for way in _COLUMNS if all(way in each for each in group)}


def _text(scores: Scores, way: str) -> str:
    return f"{scores[way]:.1f}" if way in scores else "not scored"


def _outcome(scores: Scores) -> tuple[str, Tone, list[str]]:
    """How the tuned context did against the better baseline, and the baselines of which that is true."""
    gaps = {way: round(scores["tuned"] - scores[way], 6) for way in _BASELINES if {way, "tuned"} <= scores.keys()}
    if not gaps:
        return "not compared", "unsure", []
    if min(gaps.values()) > 0:
        return "beat", "good", list(gaps)
    if lost := [way for way, gap in gaps.items() if gap < 0]:
        return "lost to", "bad", lost
    return "only tied with", "unsure", [way for way, gap in gaps.items() if gap == 0]


def _badge(scores: Scores) -> Html:
    verb, tone, _ = _outcome(scores)
    return badge({"beat": "won", "lost to": "lost", "only tied with": "tied"}.get(verb, verb), tone)


def _sentence(scores: Scores, measure: str) -> tuple[str, Tone]:
    verb, tone, rivals = _outcome(scores)
    if "tuned" not in scores:
        found = " and ".join(f"{name} scores {scores[way]:.1f}" for way, name in _BASELINES.items() if way in scores)
        return f"No tuned context was scored: {found} ({measure}).", "plain"
    if not rivals:
        return f"The tuned context scores {scores['tuned']:.1f} ({measure}), and no baseline was scored.", tone
    names, figures = " and ".join(map(_BASELINES.__getitem__, rivals)), [_text(scores, way) for way in rivals]
    return f"Context Tuning {verb} {names}: {scores['tuned']:.1f} against {' and '.join(figures)} ({measure}).", tone
