"""A comparison as a page that a reviewer can sign."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..evaluation.page import Html, Tone, badge, render, side_by_side, table, tag
from .result import CheckResult, Comparison, Pair

COLUMNS = ("Check", "Verdict", "Base passes", "Tuned passes", "Lost / gained", "Change in points (95%)")
TONES: dict[str, Tone] = {"worse": "bad", "better": "good", "no worse": "good", "too few to tell": "unsure"}
_OPEN, _SHOWN = 3, 50  # lost prompts of a check


def comparison_page(found: Comparison) -> str:
    tones: dict[int, Tone] = {0: "good", 1: "bad", 4: "unsure"}
    names = tag(
        "span", tag("b", found.tuned["name"]), " against ", tag("b", found.base["name"]), f", {found.date[:10]}"
    )
    lead = [names, *filter(None, [" ".join(found.remarks)])]
    body = [*_checks(found), *_losses(found), *_drift(found.drift), *_setting(found)]
    return render("compare", found.headline, tones[found.exit_code], lead, body)


def _checks(found: Comparison) -> Iterator[Html]:
    def row(place: int, name: str, check: CheckResult) -> list[object]:
        title = tag("a", name, href=f"#lost-{place}") if check.lost else name
        return [tag("span", title, tag("small", check.description)), badge(check.verdict, TONES[check.verdict]),
                *check.cells()]  # fmt: skip

    yield tag("h2", "Checks")
    yield table(COLUMNS, [row(place, *each) for place, each in enumerate(found.checks.items())])
    yield from (tag("p", sentence) for sentence in found.measures)


def _losses(found: Comparison) -> Iterator[Html]:
    """The largest significant loss comes first. A few are lost by chance in any check, and those stay folded."""
    lost = [(place, name, check) for place, (name, check) in enumerate(found.checks.items()) if check.lost]
    if lost:
        yield tag("h2", "Lost answers")
    for place, name, check in sorted(lost, key=lambda each: (each[2].verdict != "worse", each[2].change)):
        pairs, is_worse = check.losses(), check.verdict == "worse"
        yield tag("h3", name, " ", badge(check.verdict, TONES[check.verdict]), id=f"lost-{place}")
        yield from map(_pair, pairs[: _OPEN * is_worse])
        if rest := pairs[_OPEN * is_worse : _SHOWN]:
            label = f"{len(rest)} more" if is_worse else f"{len(rest)} lost"
            label += f" (compare.json has all {len(pairs)})" * (len(pairs) > _SHOWN)
            yield tag("details", tag("summary", label), *map(_pair, rest))


def _pair(pair: Pair) -> Html:
    prompt = tag("span", pair.prompt, *([tag("small", f"Expected: {pair.expected}")] if pair.expected else []))
    return side_by_side(prompt, ("Base", pair.base), ("Tuned", pair.tuned))


def _drift(drift: Mapping[str, Any] | None) -> Iterator[Html]:
    if drift and drift["kl_per_token"] > 1e-3:
        pairs = (
            side_by_side(
                each["prompt"], ("Base", each["base"]), (f"Tuned, KL {each['kl_per_token']:.2g}", each["tuned"])
            )
            for each in drift["largest"]
        )
        yield tag("h2", "Drift")
        yield tag("details", tag("summary", "Where the tuned model is furthest from the base model's answer"), *pairs)


def _setting(found: Comparison) -> Iterator[Html]:
    if found.not_tested:
        yield tag("h2", "Not tested")
        yield table(("Check", "Why"), [(name, why[0].upper() + why[1:]) for name, why in found.not_tested.items()])
    yield tag("h2", "What was compared")
    keys = dict.fromkeys([*found.base, *found.tuned])
    rows = [[_label(key), _shown(found.base.get(key)), _shown(found.tuned.get(key))] for key in keys]
    yield table(("Model", "Base", "Tuned"), [row for row in rows if any(row[1:])])
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    settings = {**found.settings, "versions": versions, "date": found.date}
    yield tag("h3", "Settings")
    yield table(
        ("Setting", "Value"), [(_label(key), _shown(value)) for key, value in settings.items() if _shown(value)]
    )
    yield tag(
        "p",
        "Both models answered the same prompts greedily. A check is worse if its loss is above the tolerance and "
        "significant at 5% over all checks, with the prompts of one template counted as one. It is no worse if the "
        "interval rules out a loss of 15 points, and of half of what the base model passes.",
        class_="note",
    )


def _label(key: str) -> str:
    return key.replace("_", " ").capitalize()


def _shown(value: object) -> str:
    return "" if value is None else ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
