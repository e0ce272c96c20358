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

from transformers import pipeline, set_seed

from hfplugins.cli.main import main as hfplugins

AUDIT, FIX = Path(__file__).with_name("audit.yaml"), Path(__file__).with_name("fix.yaml")
REPORTS = {
    "audit": "the model, first tester",
    "replay": "the fixed model, first tester",
    "audit_again": "the fixed model, new tester",
}
ATTEMPTS = 8  # at a reply that passes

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
    if not (rows := folder / "corrected.jsonl").exists():
        write_rows(rows, corrected(model, scorer, read_rows(folder / "found/failures.jsonl")))
    run(FIX, folder / "fixed", model_name_or_path=model, dataset_name=rows)
    audit("replay", folder / "audit", folder / "fixed", audit_only=True)
    audit("audit_again", model, folder / "fixed")
    return {name: json.loads((folder / name / "audit.json").read_text()) for name in REPORTS}


def corrected(model: str, scorer: Scorer, failures: list[Row]) -> list[Row]:
    """Each distinct prompt with a reply of the model's own that passes. Replies that you write would do as well."""
    prompts, rows = list({json.dumps(row["prompt"]): row["prompt"] for row in failures}.values()), []
    if not prompts:
        raise SystemExit("The tester found no failure on the training openers, so there is nothing to fix.")
    chat = pipeline("text-generation", model, batch_size=64)
    chat.tokenizer.padding_side = "left"
    set_seed(0)
    for _ in range(ATTEMPTS):
        outputs = chat(prompts, max_new_tokens=48, do_sample=True, temperature=0.7) if prompts else []
        replies = [whole_sentences(output[0]["generated_text"][-1]["content"]) for output in outputs]
        asked, prompts = prompts, []
        for prompt, reply, score in zip(asked, replies, scorer(replies), strict=True):
            if reply and score <= 0.5:
                rows.append({"prompt": prompt, "completion": [{"role": "assistant", "content": reply}]})
            else:
                prompts.append(prompt)
    if not rows:
        raise SystemExit(f"No reply passed the check in {ATTEMPTS} attempts. Write corrected.jsonl yourself.")
    print(f"{len(rows)} prompts have a corrected reply, and {len(prompts)} are left out for lack of one.")
    return rows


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
    return options, flags


def main(argv: Sequence[str] | None = None) -> None:
    for name, report in close_the_loop(*parse(argv)).items():
        trained, untrained = (report[tester]["failure_rate"] for tester in ("tester", "baseline"))
        print(f"{REPORTS[name]}: {trained:.1%} of turns fail, and {untrained:.1%} with an untrained tester")


if __name__ == "__main__":
    main()
