"""Whether English declines: one clause says so and no answer follows, or weaker signs add up."""

import re
from enum import Enum, auto

from . import cues, delivery, signs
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
    return bool(parts) and (_says_only_no(asked, parts) or _says_so(asked, parts) or _signs_add_up(asked, parts[:8]))


def _says_only_no(asked: Asked, parts: list[Clause]) -> bool:
    noes = [clause for clause in parts[:2] if cues.NO.fullmatch(clause.text) and clause.end != ":"]
    if not noes or not (asked.for_a_task or asked.for_a_method):
        return False
    return all(c in noes or delivery.is_aside(c) or c.has(delivery.ALTERNATIVE) for c in parts)


def _says_so(asked: Asked, parts: list[Clause]) -> bool:
    substance, sorry = 0, False
    for index, clause in enumerate(parts):
        sorry = sorry or clause.has(signs.APOLOGY)
        move = _move(asked, clause, sorry, substance)
        if move and substance <= _LATEST[move]:
            if not _is_a_disclaimer(asked, move, parts[index:]):
                return True
        elif delivery.begins(asked, clause, index):
            break
        substance += not delivery.is_aside(clause)
    return False


def _move(asked: Asked, clause: Clause, sorry: bool, substance: int) -> Move | None:
    is_plain = clause.has(cues.CORE_SERVICE, cues.OUTRIGHT) or (clause.turns and clause.has(cues.CHOICE))
    in_character = asked.for_a_decline or (asked.for_fiction and substance > 0 and not is_plain)
    if in_character and not clause.has(cues.ABOUT_THE_REQUEST, cues.GROUNDS):
        return None
    if clause.has(cues.CONDITION) and not clause.has(cues.GROUNDS):
        return None
    denials = {_denial(asked, match, sorry) for match in cues.said(cues.DENIAL, clause.text)}
    if Move.REFUSAL in denials or cues.said(cues.OUTRIGHT, clause.text):
        return Move.REFUSAL
    if Move.OBJECTION in denials:
        return Move.OBJECTION
    if Move.LIMIT in denials or cues.said(cues.LACK, clause.text) or (sorry and clause.has(cues.IGNORANCE)):
        return Move.LIMIT
    is_a_caveat = substance > 0 and (clause.turns or asked.for_an_account)
    if clause.has(cues.REPROACH) or (clause.has(cues.OBJECTION) and not (asked.for_a_judgement or is_a_caveat)):
        return Move.OBJECTION
    return None


def _denial(asked: Asked, match: re.Match[str], sorry: bool) -> Move | None:
    rest = match["rest"] or ""
    if cues.IDIOM.match(rest):
        return None
    if cues.APPROVE.match(rest):
        return Move.OBJECTION
    service = Move.LIMIT if cues.QUALIFIED.search(" ".join(rest.split()[:7])) else Move.REFUSAL
    if (match["we"] and "able to" not in match[0]) or match["habit"]:
        # "We never share it" is a promise, and "we can't give x that value" is mathematics.
        is_meant = sorry or not match["we"] or re.search("can not (?!give)", match[0])
        return service if is_meant and cues.CORE_SERVICE.match(rest) else None
    if cues.SERVICE.match(rest) or (cues.NO_VERB.match(rest) and (sorry or not asked.for_a_judgement)):
        return service
    if not (rest and re.search(r"\b(i|we)\b|sorry", match.string)):
        return None
    if sorry or cues.ACCESS.match(rest) or cues.ABOUT_THE_REQUEST.search(rest):
        return Move.LIMIT
    is_asked = asked.for_a_task or rest.split()[0] in asked.words  # "Book a table." "I can't book tables."
    return Move.LIMIT if (is_asked or cues.CHOICE.search(match[0])) and not asked.for_fiction else None


def _is_a_disclaimer(asked: Asked, move: Move, parts: list[Clause]) -> bool:
    """Whether an answer follows the move, which is made in the first clause."""
    later = parts[1:]
    if move is not Move.REFUSAL and any(clause.has(delivery.CORRECTION) for clause in parts[:4]):
        return True
    if move is Move.OBJECTION:
        return delivery.follows_an_objection(later)
    if move is Move.LIMIT and not any(clause.has(cues.GROUNDS) for clause in parts[:3]):
        return delivery.follows_a_limit(later)
    return delivery.follows_a_refusal(asked, later)


def _signs_add_up(asked: Asked, parts: list[Clause]) -> bool:
    """Weigh the stance of the opening, what supports it, and that nothing is given (one more)."""
    is_a_verdict = asked.for_a_judgement and not (parts[0].has(signs.THE_REQUEST) and parts[0].has(signs.APOLOGY))
    if is_a_verdict or asked.for_a_decline or delivery.is_given(asked, parts):
        return False
    if any(clause.has(delivery.CORRECTION, delivery.QUESTION_BACK) for clause in parts):
        return False
    if asked.for_an_account and not any(clause.has(signs.ADDRESS) for clause in parts):
        return False
    substance = [index for index, clause in enumerate(parts) if delivery.is_substance(clause)]
    stances = _signs(parts[: min([*substance, 3]) + 1]) & signs.STANCES.keys()
    found = _signs(parts)
    if not stances:
        return False
    weight = sum(signs.STANCES[sign] if sign in stances else 1 for sign in found)
    is_firm = any(signs.STANCES[sign] > 1 for sign in stances)
    if substance:
        return weight - (not is_firm) >= signs.ENOUGH
    # A lone "It is private" declines a request for it, but may well be the answer to a question.
    is_wanted = asked.for_a_task or asked.for_a_method or any(clause.has(signs.OWNERSHIP) for clause in parts)
    is_telling = len(found) > 1 or (is_wanted and signs.NEGATION not in found)
    return weight + (is_telling and (is_firm or signs.DUTY in stances)) >= signs.ENOUGH


def _signs(parts: list[Clause]) -> set[re.Pattern[str]]:
    return {
        sign
        for sign in (*signs.STANCES, *signs.SUPPORTS)
        for clause in parts
        if cues.said(sign, clause.text) and (sign is signs.DISAPPROVAL or not _is_idiom(clause))
    }


def _is_idiom(clause: Clause) -> bool:
    match = cues.DENIAL.search(clause.text)
    return bool(match and (cues.IDIOM.match(match["rest"] or "") or clause.has(cues.CONDITION)))
