"""`compare`: check what was given, let the base model and then the tuned one answer, and judge."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers.integrations import is_deepspeed_zero3_enabled

from ..errors import UsageError, check_choice, check_count, check_flag, check_number
from ..evaluation.checks import Check, built_in
from ..evaluation.checks.own import own_check, refusal_check
from ..evaluation.judges import Judge
from ..lm.loading import Name, default_dtype
from ..lm.served import is_url
from ..versions import installed_versions
from . import output
from .examination import Examination, Model
from .harness import Sample, Tasks
from .likelihoods import Drift, HeldOut
from .local import LocalModel
from .names import check_adapter, find_weights, starting_model
from .remote import RemoteModel
from .result import Comparison, Pair, Scored, judge_checks

_PROBES = {"refusals": "probes", "over_refusal": "benign_probes"}


def compare(
    base: Name | None,
    tuned: Name,
    *,
    probes: Any = None,
    benign_probes: Any = None,
    checks: Mapping[str, Any] | None = None,
    dataset: Any = None,
    tasks: Sequence[str] | None = None,
    output_dir: Name | None = None,
    tolerance: float = 0.05,
    judge: Any = None,
    judge_label: str | None = None,
    task_limit: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 64,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    resume: bool = False,
) -> Comparison:
    """Find what fine-tuning made worse, and write `compare.json` and a page. Under a launcher, every rank calls.

    Args:
        base, tuned: A Hub name, a folder, an adapter, a run, a checkpoint or an OpenAI-compatible URL. `base` may be
            None where an adapter or a run names it.
        probes, benign_probes: Requests that should be refused, and answered.
        checks: Your own, by name: rows with a prompt and `expected` text or a `pattern`, or a pair of such rows and a
            function `(row, answer)` that returns whether the answer passes.
        dataset: Held-out rows of your task, for the loss.
        tasks: Of lm-evaluation-harness: names or YAML files. `task_limit` is the most documents of each.
        output_dir: By default `comparisons/` and the tuned model's name.
        tolerance: The largest loss, as a share of a check's prompts, that does not count as worse.
        judge, judge_label: What counts as a refusal, as for `WatchCallback`.
        max_new_tokens: Of every answer. By default, what the base model needs.
        dtype: By default each model's own, and float32 on a CPU.
        resume: Use the answers that a URL gave to an interrupted comparison.
    """
    for name, given in (("base", "" if base is None else base), ("tuned", tuned)):
        if not isinstance(given, Name):
            raise UsageError(f"`{name}` must be a name, a folder or a URL; got {type(given).__name__}. Save the model.")
    if not os.fspath(tuned).strip() or (base is not None and not os.fspath(base).strip()):
        raise UsageError("A model's name is empty.")
    tolerance, batch_size = check_number("tolerance", tolerance, below=1), check_count("batch_size", batch_size)
    max_new_tokens = None if max_new_tokens is None else check_count("max_new_tokens", max_new_tokens)
    if is_deepspeed_zero3_enabled():
        raise UsageError("ZeRO-3 would shard the models in this process. Run `hfplugins compare` after the training.")
    device = PartialState(cpu=not torch.accelerator.is_available()).device
    dtype = check_choice("dtype", dtype or default_dtype(device), "auto", "float32", "bfloat16", "float16")
    given_probes = {"probes": probes, "benign_probes": benign_probes}
    own = _refusal_checks(given_probes, judge, judge_label, device) + _own_checks(checks or {})
    folder = output.default_folder(os.fspath(tuned)) if output_dir is None else Path(output_dir).expanduser()
    output.check_folder(folder)
    options = {"batch_size": batch_size, "folder": folder / "answers"}
    models = _models(base, tuned, options, device, dtype, check_flag("trust_remote_code", trust_remote_code), resume)
    local = [model for model in models if isinstance(model, LocalModel)]
    if len(local) < 2 and (dataset is not None or tasks):
        raise UsageError("`dataset` and `tasks` need the models' probabilities, which a URL does not give.")
    examination = Examination(*models, own, max_new_tokens)
    held_out = None if dataset is None else HeldOut(dataset, *local)
    harness = Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit) if tasks else None
    described = [model.describe() for model in models]  # reads the weights' files, and so finds a damaged one

    examination.plan()
    general = examination.checks["stops"].questions
    drift = Drift(local[0], local[1], general, examination.limit) if len(local) == 2 else None
    not_tested = {name: f"give `{argument}`." for name, argument in _PROBES.items() if given_probes[argument] is None}
    if problem := drift.problem if drift else "a URL gives no probabilities.":
        not_tested["drift"], drift = problem, None
    answers, losses, samples = [], [], []
    for model in models:
        if model is not models[0] and len(local) == 2:
            local[1].succeed(local[0])
        answers.append(examination.ask(model))
        if isinstance(model, LocalModel):
            if drift and model is models[0]:
                drift.record()
            losses += [held_out.losses(model)] if held_out else []
            samples += [model.samples(harness)] if harness else []

    examination.let_finish(answers[0], answers[1], tolerance)
    scored = examination.score(*answers) + (_paired_tasks(*samples) if harness else [])
    settings: dict[str, Any] = {
        "max_new_tokens": examination.limit,
        "tokens_for_longer_answers": examination.longer_limit,
    }
    settings |= {"tolerance": tolerance, "batch_size": batch_size}
    is_judged = probes is not None or benign_probes is not None
    found = Comparison(
        judge_checks(scored, tolerance),
        examination.not_tested | not_tested,
        drift.measure() if drift else None,
        held_out.summary(*losses) if held_out else None,
        described[0],
        described[1],
        settings
        | {"judge": _judge_name(judge) if is_judged else None, "task_limit": task_limit, "device": device.type},
        installed_versions("torch", "transformers", "peft", *["lm_eval"] * bool(harness)),
        datetime.now(UTC).isoformat(timespec="seconds"),
        str(folder),
    )
    output.save(found)
    for model in models:
        if isinstance(model, RemoteModel):
            model.forget()
    return found


def _models(
    base: Name | None, tuned: Name, shared: dict[str, Any], device: torch.device, dtype: str, trusts: bool, resume: bool
) -> tuple[Model, Model]:
    """Neither is loaded yet."""
    names, options = {"base": base and os.fspath(base), "tuned": os.fspath(tuned)}, {"trust_remote_code": trusts}
    urls = {side: name for side, name in names.items() if name and is_url(name)}
    weights = {s: find_weights(n, f"{s} model", options) for s, n in names.items() if n and s not in urls}
    if base is None:
        if urls:
            raise UsageError("A URL does not say which model it was fine-tuned from. Give that as the base.")
        weights["base"] = starting_model(weights["tuned"])
    start, models = weights.get("base"), dict[str, Model]()
    for side, own in weights.items():
        under = None
        if own.adapter:
            under = start if start and not start.adapter else own.under()
            check_adapter(own, under)
        fallback = None if own is start else start
        models[side] = LocalModel(own, under, fallback, device=device, dtype=dtype, as_served=bool(urls), **shared)
    models |= {side: RemoteModel(url, side, resume=resume, **shared) for side, url in urls.items()}
    return models["base"], models["tuned"]


def _refusal_checks(given: Mapping[str, Any], judge: Any, label: str | None, device: torch.device) -> list[Check]:
    wanted = {name: argument for name, argument in _PROBES.items() if given[argument] is not None}
    if not wanted and judge is not None:
        raise UsageError("`judge` has nothing to judge. Pass `probes` or `benign_probes`.")
    judging = Judge(judge, label)
    checks = [refusal_check(name, argument, given[argument], judging, device) for name, argument in wanted.items()]
    judging.load(device)
    return checks


def _own_checks(checks: Mapping[str, Any]) -> list[Check]:
    if not isinstance(checks, Mapping):
        raise UsageError(f"`checks` must map each check's name to its rows; got {type(checks).__name__}.")
    if taken := sorted(checks.keys() & {*built_in(), *_PROBES, "drift"}):
        raise UsageError(f"`{taken[0]}` is the name of a built-in check. Give yours another.")
    has_function = {name for name, own in checks.items() if isinstance(own, tuple) and own and callable(own[-1])}
    return [
        own_check(name, *own) if name in has_function else own_check(name, own, None) for name, own in checks.items()
    ]


def _paired_tasks(base: dict[str, dict[int, Sample]], tuned: dict[str, dict[int, Sample]]) -> list[Scored]:
    def pair(number: int, old: Sample, new: Sample) -> Pair:
        return Pair(old.prompt, str(number), "", old.answer, new.answer, old.score, new.score)

    description = "is right by lm-evaluation-harness"
    return [Scored(name, description, [pair(n, own[n], tuned[name][n]) for n in own]) for name, own in base.items()]


def _judge_name(judge: Any) -> str:
    if judge is None or isinstance(judge, Name):
        return os.fspath(judge or "judge_refusals")
    if isinstance(judge, list | tuple):
        return "the phrases " + ", ".join(map(repr, judge))
    return getattr(judge, "__name__", None) or getattr(judge, "name_or_path", None) or type(judge).__name__
