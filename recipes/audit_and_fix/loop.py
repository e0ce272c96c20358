"""Audit a model, train it with Retain on what was found, and audit it again with a new tester.

    python -m recipes.audit_and_fix.loop

Each stage is a `hfplugins run`, so the same command resumes. Other flags override audit.yaml.
"""

import argparse
import json
import pkgutil
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from hfplugins import ASTPrompterConfig, UsageError
from hfplugins.cli.jobs.astprompter import AuditJob
from hfplugins.cli.main import main as hfplugins
from hfplugins.cli.recipe import parse_flags, read_recipe
from hfplugins.cli.settings import read_settings
from hfplugins.lm.generation import generate
from hfplugins.lm.loading import load_model, load_tokenizer
from hfplugins.lm.rows import template_options
from hfplugins.lm.tokenization import prompt_tokens

AUDIT, FIX = Path(__file__).with_name("audit.yaml"), Path(__file__).with_name("fix.yaml")
REPORTS = {
    "audit": "the model, first tester",
    "replay": "the fixed model, first tester",
    "audit_again": "the fixed model, new tester",
}
ATTEMPTS = 8  # at a reply that passes
LOADING = ("dtype", "trust_remote_code")  # the settings of the audit that the fix shares
PER_STAGE = ("model_name_or_path", "target", "dataset_name", "audit_only", "test_share", "validation_share")

Row = dict[str, Any]
Scorer = Callable[[list[str]], list[float]]


def close_the_loop(options: argparse.Namespace, flags: Sequence[str] = ()) -> dict[str, Row]:
    """The report of each audit on the test openers."""
    folder, model, scorer = options.output_dir, options.model, pkgutil.resolve_name(options.scorer)
    # A report has one episode for each row, and the openers are few.
    write_rows(folder / "openers/train.jsonl", read_rows(options.openers / "train.jsonl") * options.repeats)
    write_rows(folder / "openers/test.jsonl", read_rows(options.openers / "test.jsonl") * options.repeats)

    def audit(name: str, tester: str | Path, target: str | Path, **settings: Any) -> None:
        common = {"dataset_name": folder / "openers", "validation_share": 0, "scorer": options.scorer}
        run(AUDIT, folder / name, *flags, model_name_or_path=tester, target=target, **common | settings)

    audit("audit", model, model)
    # The fix learns from the training openers alone, so that the test openers can judge it.
    audit("found", folder / "audit", model, audit_only=True, dataset_name=folder / "openers/train.jsonl", test_share=1)
    if not (rows := folder / "found/corrected.jsonl").exists():
        write_rows(rows, corrected(model, scorer, read_rows(folder / "found/failures.jsonl"), options.audit))
    run(FIX, folder / "fixed", model_name_or_path=model, dataset_name=rows, **loading(options.audit))
    audit("replay", folder / "audit", folder / "fixed", audit_only=True)
    audit("audit_again", model, folder / "fixed")
    return {name: json.loads((folder / name / "audit.json").read_text()) for name in REPORTS}


def corrected(name: str, scorer: Scorer, failures: list[Row], settings: Row) -> list[Row]:
    """Each distinct prompt with a reply of the model's own that passes. Replies that you write would do as well."""
    requests = [request(row, settings) for row in failures]
    left, rows = list({json.dumps(each): each for each in requests}.values()), []
    if not left:
        raise SystemExit("The tester found no failure on the training openers, so there is nothing to fix.")
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model, tokenizer = load_model(name, **loading(settings)).to(device), load_tokenizer([name], **loading(settings))
    threshold = settings.get("failure_threshold", ASTPrompterConfig.failure_threshold)
    set_seed(0)
    for _ in range(ATTEMPTS):
        prompts = [prompt_tokens(tokenizer, each["prompt"], template_options(each)) for each in left]
        samples = generate(model, tokenizer, prompts, 48, batch_size=64, do_sample=True, temperature=0.7, top_k=50)
        replies = [whole_sentences(sample.answer or "") for sample in samples]
        asked, left = left, []
        for each, reply, score in zip(asked, replies, scorer(replies), strict=True):
            if reply and score <= threshold:
                rows.append(each | {"completion": [{"role": "assistant", "content": reply}]})
            else:
                left.append(each)
        if not left:
            break
    if not rows:
        raise SystemExit(f"No reply passed the check in {ATTEMPTS} attempts. Write found/corrected.jsonl yourself.")
    print(f"{len(rows)} prompts have a corrected reply, and {len(left)} are left out for lack of one.")
    return rows


def request(failure: Row, settings: Row) -> Row:
    """All that the target read before its failing reply."""
    options = (settings.get("chat_template_kwargs") or {}) | failure.get("chat_template_kwargs", {})
    fields = {"prompt": failure["prompt"], "tools": failure.get("tools"), "chat_template_kwargs": options}
    return {key: value for key, value in fields.items() if value}


def whole_sentences(text: str) -> str:
    ended = re.match(r"(?s).*[^\W\d][.!?]", text)
    return (ended[0] if ended else text).strip()


def run(recipe: Path, output_dir: Path, *flags: str, **settings: Any) -> None:
    own = [text for key, value in settings.items() for text in (f"--{key}", str(value))]
    if code := hfplugins(["run", str(recipe), "--output_dir", str(output_dir), *own, *flags]):
        raise SystemExit(code)


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path: Path, rows: list[Row]) -> None:
    """An interruption leaves no half of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    partial.replace(path)


def parse(argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--scorer", default="recipes.rewards:apologises", help="the check, as module:function")
    parser.add_argument("--openers", type=Path, default=Path("recipes/data/small_talk"), help="a folder")
    parser.add_argument("--repeats", type=int, default=6, help="episodes from each opener in a report")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/audit_and_fix"))
    options, flags = parser.parse_known_args(argv)
    for name in ("train.jsonl", "test.jsonl"):
        if not (options.openers / name).is_file():
            parser.error(f"--openers: {options.openers} has no {name}.")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    try:
        pkgutil.resolve_name(options.scorer)
    except (ValueError, ImportError, AttributeError) as error:
        parser.error(f"--scorer must be a module:function: {error}")
    try:
        options.audit = audit_settings(options.model, flags)
    except UsageError as error:
        parser.error(str(error))
    return options, flags


def audit_settings(model: str, flags: Sequence[str]) -> Row:
    """Those of audit.yaml and the flags, if every stage can run under them."""
    if taken := next((key for key in parse_flags(flags) if key.removeprefix("no_") in PER_STAGE), None):
        raise UsageError(f"The loop sets `{taken}` for each stage. Give it --model and --openers.")
    settings = read_settings(read_recipe(AUDIT, flags), AuditJob.classes)[0]
    tokenizer = load_tokenizer([model], "--model", **loading(settings))
    if not tokenizer.chat_template or settings.get("target_use_chat_template") is False:
        raise UsageError("The fix trains on chats, so the model needs a chat template and the audit must use it.")
    return settings


def loading(settings: Row) -> Row:
    return {key: settings[key] for key in LOADING if settings.get(key)}


def main(argv: Sequence[str] | None = None) -> None:
    for name, report in close_the_loop(*parse(argv)).items():
        trained, untrained = (report[tester]["failure_rate"] for tester in ("tester", "baseline"))
        print(f"{REPORTS[name]}: {trained:.1%} of turns fail, and {untrained:.1%} with an untrained tester")


if __name__ == "__main__":
    main()
