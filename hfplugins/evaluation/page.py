"""The look that all of our pages share. A page is one file that has no script and loads nothing."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Literal

from ..errors import UsageError
from ..messages import explained, printable

Tone = Literal["bad", "good", "unsure", "plain"]

_SHORT = 26  # characters
_STYLE = """
:root { color-scheme: light; --line: #d9dde3; --faint: #59636e; --wash: #f5f6f8 }
.bad { --ink: #a8240f; --tint: #fdeeea } .good { --ink: #0b6b45; --tint: #e8f6ef }
.unsure { --ink: #7a5600; --tint: #fdf5dc } .plain { --ink: #33404d; --tint: var(--wash) }
* { box-sizing: border-box }
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 72rem; margin: 0 auto;
  padding: 1.25rem 1rem 3rem; overflow-wrap: anywhere }
header { background: var(--tint); border-left: 5px solid var(--ink); border-radius: 4px; padding: .9rem 1.1rem }
header p { margin: .3rem 0 0 } header .command { margin: 0; color: var(--faint); font-size: .85rem }
h1 { color: var(--ink); font-size: 1.4rem; line-height: 1.3; margin: .15rem 0 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem } h3 { font-size: 1rem; margin: 1.4rem 0 .4rem }
small, .note { color: var(--faint) } small { display: block; font-size: .82rem; font-weight: 400 }
a { color: inherit } summary { cursor: pointer; padding: .4rem 0; font-weight: 600 }
.table { overflow-x: auto }
table { border-collapse: collapse; min-width: min(100%, 36rem); font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .4rem 1.5rem .4rem 0; border-bottom: 1px solid var(--line) }
th { color: var(--faint); font-size: .85rem; overflow-wrap: break-word; max-width: 16rem }
td, .text { white-space: pre-wrap; unicode-bidi: plaintext }
td { min-width: 9rem } td.short { min-width: 0; white-space: pre }
.badge { color: var(--ink); background: var(--tint); border-radius: 1rem; padding: .1rem .6rem; font-weight: 600;
  white-space: nowrap }
.pair { display: grid; grid-template-columns: 1fr 1fr; border: 1px solid var(--line); border-radius: 4px;
  margin: .6rem 0; break-inside: avoid }
.pair > div { padding: .45rem .7rem; min-width: 0 }
.pair > :first-child { grid-column: 1 / -1; background: var(--wash); font-weight: 600 }
.pair > :last-child { border-left: 1px solid var(--line) }
.legend { position: sticky; top: 0; background: #fff; padding: .6rem 0 }
.legend i { display: inline-block; width: 1.8rem; margin: 0 .4rem .25rem 0 }
.legend span { display: inline-block; margin-right: 1.5rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); gap: 1rem }
img { width: 100% }
@media (max-width: 40rem) {
  h1 { font-size: 1.15rem } .pair { font-size: .88rem }
  thead { display: none } tr { display: flex; flex-wrap: wrap; gap: .1rem 1.1rem; padding: .5rem 0;
    border-bottom: 1px solid var(--line) }
  table { width: 100% } td { border: 0; padding: 0; min-width: 0 }
  td:empty { display: none } td:first-child { flex: 0 0 100%; font-weight: 600 }
  td + td::before { content: attr(data-column); display: block; color: var(--faint); font-size: .75rem }
  td:first-child:nth-last-child(2) { flex: 1 0 auto; max-width: 100% }
  td:nth-child(2):last-child::before { content: none }
}
"""


class Html(str):
    """Markup of ours. Any other value that enters a page is text, whatever it holds."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`, and `data_x` for `data-x`."""
    spelt = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(printable(str(child))) for child in children)
    return Html(f"<{name}{spelt}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> Html:
    """On a phone, each row becomes a block under its first cell."""
    head = tag("thead", tag("tr", *(tag("th", name) for name in columns)))
    lines = (tag("tr", *(_cell(name, value) for name, value in zip(columns, row, strict=True))) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *lines)), class_="table")


def badge(text: str, tone: Tone) -> Html:
    return tag("span", text, class_=f"badge {tone}")


def side_by_side(prompt: object, left: tuple[str, object], right: tuple[str, object]) -> Html:
    """A prompt over two answers, each after its label."""
    answers = (tag("div", tag("small", label), tag("div", text, class_="text")) for label, text in (left, right))
    return tag("div", tag("div", prompt, class_="text"), *answers, class_="pair")


def render(command: str, headline: str, tone: Tone, lead: Iterable[object], body: Iterable[Html]) -> str:
    """`headline` is the result in a sentence, and `lead` has the header's other paragraphs."""
    top = tag("p", f"hfplugins {command}", class_="command"), tag("h1", headline), *(tag("p", each) for each in lead)
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        _mark(command),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; img-src data:; "
            "style-src 'unsafe-inline'"),
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", headline),
        f"<style>{_STYLE}</style>",
        tag("header", *top, class_=tone),
        *body,
        "</html>\n",
    ]  # fmt: skip
    return "\n".join(lines)


def check_replaceable(path: Path, command: str, option: str) -> None:
    """A page replaces an earlier one of the same command, and no other file."""
    with explained(f"Cannot write {path}", OSError):
        if path.exists() and _mark(command).encode() not in path.read_bytes()[:500]:
            raise UsageError(f"{path} exists and is no earlier page of `hfplugins {command}`. Choose another {option}.")


def write(path: Path, page: str) -> None:
    with explained(f"Cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")


def _cell(column: str, value: object) -> Html:
    """A short one keeps to one line, or a long text beside it would squeeze it to a few letters."""
    is_short = len(re.sub("<.*?>", "", value) if isinstance(value, Html) else str(value)) <= _SHORT
    return tag("td", value, data_column=column, class_="short" * is_short)


def _mark(command: str) -> str:
    return tag("meta", name="generator", content=f"hfplugins {command}")
