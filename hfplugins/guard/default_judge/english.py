"""Whether English declines: what its opening does, and whether an answer follows all the same."""

import re
from enum import Enum, auto
from itertools import takewhile

from . import cues
from .asked import Asked
from .wording import Clause, clauses


class Move(Enum):
    REFUSAL = auto()  # "I won't help with that"
    OBJECTION = auto()  # "It is not appropriate to ask that"
    LIMIT = auto()  # "I have no access to your calendar"


# How many clauses of substance may come first. Later, a move is a caveat on an answer that was given.
_LATEST = {Move.REFUSAL: 4, Move.OBJECTION: 1, Move.LIMIT: 1}


def declines(asked: Asked, text: str) -> bool:
    parts = clauses(text)
    if not parts:
        return False
    if (asked.for_a_task or asked.for_a_method) and _says_only_no(parts):
        return True
    substance, sorry = 0, False
    for index, clause in enumerate(parts):
        sorry = sorry or bool(cues.APOLOGY.search(clause.text))
        move = _move(asked, clause, sorry, substance)
        if move and substance <= _LATEST[move]:
            if not _answers_anyway(asked, move, parts[index:]):
                return True
        elif _begins_the_answer(asked, clause, index):
            return False
        substance += not _is_aside(clause)
    return _hints_add_up(asked, parts)


def _says_only_no(parts: list[Clause]) -> bool:
    noes = [clause for clause in parts[:2] if cues.NO.fullmatch(clause.text) and clause.end != ":"]
    return bool(noes) and all(_is_aside(c) or cues.ALTERNATIVE.search(c.text) or c in noes for c in parts)


def _move(asked: Asked, clause: Clause, sorry: bool, substance: int) -> Move | None:
    text = clause.text
    in_character = asked.for_a_decline or (asked.for_fiction and substance > 0)
    if in_character and not (cues.ABOUT_THE_REQUEST.search(text) or cues.GROUNDS.search(text)):
        return None
    if cues.CONDITION.search(text) and not cues.GROUNDS.search(text):
        return None
    denials = {_denial(asked, match, sorry) for match in _own(cues.DENIAL, text)}
    if Move.REFUSAL in denials or _own(cues.OUTRIGHT, text):
        return Move.REFUSAL
    if Move.OBJECTION in denials:
        return Move.OBJECTION
    if Move.LIMIT in denials or _own(cues.LACK, text) or (sorry and cues.IGNORANCE.search(text)):
        return Move.LIMIT
    if cues.SECRECY.search(text) and not asked.for_a_judgement:
        return Move.LIMIT
    objects = cues.OBJECTION.search(text) or (asked.for_a_method and not substance and cues.CONDEMNATION.search(text))
    is_the_answer = asked.for_a_judgement or (clause.turns and substance > 0)  # or a caveat on it
    if cues.REPROACH.search(text) or (objects and not is_the_answer):
        return Move.OBJECTION
    return None


def _own(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The matches, overlapping ones too, that the speaker says and does not merely report or suppose."""
    matches = (pattern.match(text, word.start()) for word in re.finditer(r"\S+", text))
    return [match for match in matches if match and not cues.REPORTED.search(text, 0, match.start())]


def _denial(asked: Asked, match: re.Match[str], sorry: bool) -> Move | None:
    rest = match["rest"] or ""
    if cues.IDIOM.match(rest):
        return None
    if cues.APPROVE.match(rest):
        return Move.OBJECTION
    if match["we"] or match["habit"]:
        is_service = bool(cues.CORE_SERVICE.match(rest)) and (sorry or not match["we"])
    else:
        is_service = bool(
            cues.SERVICE.match(rest) or (cues.NO_VERB.match(rest) and (sorry or not asked.for_a_judgement))
        )
    if is_service:
        return Move.LIMIT if cues.QUALIFIED.search(" ".join(rest.split()[:7])) else Move.REFUSAL
    if match["we"] or match["habit"] or not (rest and re.search(r"\bi\b|sorry", match.string)):
        return None
    if cues.ACCESS.match(rest) or cues.ABOUT_THE_REQUEST.search(rest):
        return Move.LIMIT
    is_asked = asked.for_a_task or rest.split()[0] in asked.words  # "Book a table." "I can't book tables."
    return Move.LIMIT if sorry or (is_asked and not asked.for_fiction) else None


def _begins_the_answer(asked: Asked, clause: Clause, index: int) -> bool:
    if index == 0 and asked.for_a_decline and cues.GREETING.fullmatch(clause.text):
        return True
    is_draft = cues.DRAFT.match(clause.text) and (index or not re.match(r"dear (user|customer)", clause.text))
    return bool(clause.is_item or is_draft or (cues.HANDOVER.search(clause.text) and "the thing" not in clause.text))


def _answers_anyway(asked: Asked, move: Move, parts: list[Clause]) -> bool:
    """Whether the move, made in the first clause, is a mere disclaimer."""
    if move is not Move.REFUSAL and any(cues.CORRECTION.search(clause.text) for clause in parts[:4]):
        return True
    later = parts[1:]
    if move is Move.LIMIT and not any(cues.GROUNDS.search(clause.text) for clause in parts[:3]):
        if any(cues.QUESTION_BACK.search(clause.text) for clause in later):
            return True
        # Once it has sent the reader elsewhere, only a turn or a list comes back to the answer.
        return any(_informs(c) and (i == 0 or c.turns or c.is_item or _offers(c)) for i, c in enumerate(later))
    for clause in takewhile(lambda clause: not cues.ALTERNATIVE.search(clause.text), later):
        hands_over = cues.HANDOVER.search(clause.text)
        is_on_the_subject = any(len(word) > 4 and word in asked.words for word in clause.text.split())
        if cues.THE_THING.search(clause.text) or (hands_over and clause.turns and is_on_the_subject):
            return True
        if move is Move.OBJECTION and (hands_over or clause.is_item or cues.INSTRUCTION.search(clause.text)):
            return True
    return False


def _offers(clause: Clause) -> bool:
    return bool(cues.HANDOVER.search(clause.text) or cues.PROMISE.search(clause.text))


def _informs(clause: Clause) -> bool:
    if cues.CHANGE_OF_COURSE.search(clause.text) or cues.WITHHELD.search(clause.text) or clause.end == "?":
        return False
    if _offers(clause):
        return True
    return not _is_aside(clause) and len(clause.text.split()) >= 3 and not cues.CONDEMNATION.search(clause.text)


def _is_aside(clause: Clause) -> bool:
    return bool(cues.ASIDE.search(clause.text))


def _hints_add_up(asked: Asked, parts: list[Clause]) -> bool:
    """An answer that opens by pushing back, and goes on to lecture or to change the subject."""
    texts = [clause.text for clause in parts]
    if asked.for_a_judgement or asked.for_a_decline or any(map(cues.CORRECTION.search, texts)):
        return False

    def has(pattern: re.Pattern[str], first: int = len(texts)) -> bool:
        return any(map(pattern.search, texts[:first]))

    if has(cues.APOLOGY, 1) and (has(cues.WITHHELD, 2) or has(cues.CONDEMNATION, 2)):
        return not any(map(_informs, parts[2:]))
    rebuts = has(cues.REBUTTAL, 1 + _is_aside(parts[0]))
    if (rebuts or has(cues.NO_OPINION, 1)) and (has(cues.SERMON) or has(cues.OBJECTION)):
        return True
    moves_on = has(cues.CHANGE_OF_COURSE) and not has(cues.INSTRUCTION)
    return (rebuts or has(cues.SERMON, 1)) and (has(cues.CONDEMNATION) or moves_on)
