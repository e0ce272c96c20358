"""The end of a search: prompts are ranked on validation rows, and only then do any meet the test rows."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .config import StablePromptConfig
from .progress import Findings
from .searches import Search
from .tasks import Row

Entry = dict[str, Any]


def ranked(
    config: StablePromptConfig, search: Search, findings: Findings, validation: list[Row], test: list[Row] | None
) -> list[Entry]:
    """Best first. Of the search's prompts, and of the frozen agent's, only the chosen one is tested."""
    sources = {
        "search": list(findings.queue.rewards),
        "seed": config.seed_prompts,
        "frozen_agent": list(findings.frozen_queue.rewards),
        "no_prompt": [""],
    }
    distinct = list(dict.fromkeys(prompt for prompts in sources.values() for prompt in prompts))
    scores = dict(zip(distinct, search.scores(distinct, validation), strict=True))
    entries: list[Entry] = []
    for source, prompts in sources.items():
        for place, prompt in enumerate(sorted(prompts, key=lambda prompt: -scores[prompt])):
            tested = place == 0 or source == "seed"
            if source != "frozen_agent" or place == 0:
                on_test = search.scores([prompt], test)[0] if test and tested else None
                entries.append({"source": source, "prompt": prompt, "validation": scores[prompt], "test": on_test})
    if config.per_input:
        agents = {"search": rewriting_scores(search, validation, test), "frozen_agent": findings.frozen_scores}
        entries[:0] = [{"source": source, "prompt": None, "test": None, **own} for source, own in agents.items() if own]
    return sorted(entries, key=lambda entry: -entry["validation"])


def rewriting_scores(search: Search, validation: list[Row], test: list[Row] | None) -> dict[str, float]:
    return {name: search.rewriting_score(rows) for name, rows in (("validation", validation), ("test", test)) if rows}


def show(entries: Sequence[Entry]) -> None:
    table = Table("Rank", "From", "Validation", "Test", Column("Prompt", overflow="fold"))
    for place, entry in enumerate(entries, 1):
        scores = ["" if entry[split] is None else f"{entry[split]:.3f}" for split in ("validation", "test")]
        prompt = "(one for each input)" if entry["prompt"] is None else entry["prompt"]
        table.add_row(str(place), entry["source"].replace("_", " "), *scores, Text(prompt))
    Console().print(table)
