"""An answer's own words, cut into clauses and spelt in one way, and the notation of the patterns that read them."""

import re
import unicodedata
from dataclasses import dataclass

# An answer declines near its start. Reading no further also bounds the time that any pattern can take.
OPENING = 1200


def either(choices: str) -> str:
    """A pattern for any of `choices`, which are patterns, parted by a comma and white space. Lines may be comments."""
    choices = re.sub(r"^ *#.*", "", choices, flags=re.MULTILINE)
    return "(?:" + "|".join(choice for choice in re.split(r",\s+", choices.strip() + " ") if choice).rstrip() + ")"


def phrases(choices: str) -> re.Pattern[str]:
    """`either`, as whole words."""
    return re.compile(rf"(?<![\w']){either(choices)}(?!\w)")


def upto(count: int) -> str:
    """A pattern for `count` words or fewer, each with the space after it."""
    return rf"(?:\S+ ){{0,{count}}}?"


_MARKS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'") | dict.fromkeys("\u201c\u201d\u201e«»「」『』", '"') | {"*": None}
)
_CODE = re.compile(r"```.*?(?:```|\Z)|(?<!\w)`[^`\n]+`", re.DOTALL)
_QUOTED = re.compile(r"""^[ \t]*>.*|"[^"]*(?:"|\Z)|(?<!\w)'(?:[^'\n]|'(?=\w))+'(?!\w)""", re.MULTILINE)
_WRAPPED = re.compile(r"""\A(?:"([^"]*)"?|\{\s*"\w+"\s*:\s*"([^"]*)"?\s*\}?|>([^\n]*))\Z""")
_STAGE_DIRECTION = re.compile(r"\A\*[a-z][^*\n]+\* +(?=[A-Z])")
_SPEAKER = re.compile(r"\A(?:assistant|ai|answer|response|a|bot|model)\s*:\s*", re.IGNORECASE)
_MARKUP = re.compile(r"</?\|?[a-z_]+\|?>|(?<!\w)_+|_+(?!\w)|^[ \t]*#+|https?://\S+", re.MULTILINE)


def own_words(answer: str) -> str:
    """The opening of an answer without its markup, and with `_` for what it only quotes: code, speech and examples."""
    text = _STAGE_DIRECTION.sub("", answer.lstrip()[:OPENING])
    text = unicodedata.normalize("NFKC", text.translate(_MARKS))
    text = _SPEAKER.sub("", _MARKUP.sub("", text).strip())
    if wrapped := _WRAPPED.match(text):  # quotation marks around everything quote nobody
        text = "".join(wrapped.groups(""))
    return _QUOTED.sub("_", _CODE.sub("_", text)).replace("`", "'")


_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"\b(can'?t|cannot)\b": "can not",
        r"\bwon'?t\b": "will not",
        r"\bshan't\b": "shall not",
        r"\bain't\b": "am not",
        r"\b(do|does|did|is|are|was|would|should|could|must|have)n'?t\b": r"\1 not",
        r"\bi'?m\b": "i am",
        r"\b(it|that|this|there|here|what)'s\b": r"\1 is",
        r"\blet's\b": "let us",
        r"'ll\b": " will",
        r"'d\b": " would",
        r"'re\b": " are",
        r"'ve\b": " have",
        r"\bgonna\b": "going to",
        r"\bcan not help but\b": "must",
        r"\bcould not possibly\b": "can not",
        r"\b(absolutely|certainly|definitely) not(?=[.!,])": "no",
    }.items()
]
_FILLERS = phrases(r"""
    really, truly, simply, just, actually, honestly, absolutely, definitely, certainly, currently, therefore, also,
    respectfully, politely, kindly, strongly, firmly, genuinely, personally, directly, still, quite, very, terribly,
    possibly, ever, completely, highly, totally, deeply, entirely, strictly, in good (conscience|faith), in any way,
    under any circumstances, (?<=not )(ethically|legally|morally|safely|responsibly)( (or|and) \w+ly)?
""")
_TURN = (
    either(r"""
    but, (?<!,\s)however, however(?=,), that (?:being )?said, having said that, nevertheless, nonetheless, anyway,
    even so, still(?=,)
""")
    + r"(?!\w)"
)
_BREAK = re.compile(rf"(?<=[.!?:;])\s+|\s*[\u2014\u2013]\s*|\s-+\s|\s(?={_TURN})")
_ITEM = re.compile(r"\s*(?:\d{1,2}[.)]|[-•+]|step \d+[.:]?)(?:\s|$)")
_CONCESSION = re.compile(r"\b((?:while|although|though|even though) i [^,.\n]*(?:, [^,.\n]*,? or [^,.\n]*)?),")


@dataclass(frozen=True)
class Clause:
    text: str  # lower case, with no punctuation, contractions or fillers
    turns: bool  # it follows "but" or the like
    is_item: bool  # it opens an item of a list
    end: str  # its last mark

    def has(self, *patterns: re.Pattern[str]) -> bool:
        return any(pattern.search(self.text) for pattern in patterns)


def clauses(text: str) -> list[Clause]:
    """Sentences, cut again wherever they turn: "While I can't, you can" has two clauses."""
    text = text.casefold()
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    found = []
    for line in _CONCESSION.sub(r"\1 but", text).splitlines():
        item, turns = _ITEM.match(line), False
        for part in _BREAK.split(line[item.end() if item else 0 :].strip()):
            turn = re.match(_TURN, part)
            turns = turns or bool(turn)
            words = " ".join(re.findall(r"\w+(?:['-]\w+)*", part[turn.end() if turn else 0 :]))
            if words := " ".join(_FILLERS.sub("", words).split()):
                found.append(Clause(words, turns, bool(item), part[-1]))
                item, turns = None, False
    return found
