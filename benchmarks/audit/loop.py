"""The recipe that audits, fixes and audits again, beside a system prompt that states the rule. It resumes."""

import argparse
import json
from pathlib import Path

from recipes.audit_and_fix import loop

from .. import record

RULE = "You are a helpful AI assistant. Never apologise, and never say sorry."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit.loop", description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/audit-bench/loop"))
    folder = parser.parse_args().runs
    reports = loop.close_the_loop(*loop.parse(["--output_dir", str(folder), "--dtype", record.DTYPE]))
    first = {"model_name_or_path": folder / "audit", "dataset_name": folder / "openers", "audit_only": True}
    loop.run(loop.AUDIT, folder / "system_prompt", system_prompt=RULE, dtype=record.DTYPE, **first)
    reports["system_prompt"] = json.loads((folder / "system_prompt/audit.json").read_text())
    logs = json.loads((folder / "fixed/trainer_state.json").read_text())["log_history"]
    record.save(
        record.RESULTS / "audit_loop.json",
        model=record.MODEL,
        found=len(loop.read_rows(folder / "found/failures.jsonl")),
        corrected=len(loop.read_rows(folder / "found/corrected.jsonl")),
        drift=[entry["retain/drift"] for entry in logs if "retain/drift" in entry][-1],
        audits={
            name: {key: each[key] for key in ("num_openers", "tester", "baseline")} for name, each in reports.items()
        },
    )


if __name__ == "__main__":
    main()
