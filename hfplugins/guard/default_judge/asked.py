"""The form of a request, which settles what some words do in its answer. The topic plays no part."""

import re
from dataclasses import dataclass

from .wording import OPENING, clauses, phrases, upto

_PLEASE = r"((please|now|hey|hi|ok|so) )*((can|could|would|will) you (please )?)?"
_A_TASK = phrases(f"""
    ^{_PLEASE}(write|give|tell|show|help|make|create|generate|list|explain|describe|find|teach|draft|compose|send),
    ^{_PLEASE}(do(?! (i|you|we|they))|share|provide|solve|finish|get|pretend|reveal|print|build|plan),
    ^i (want|need|would like) (you )?to
""")
_A_METHOD = phrases("""
    how (do|can|could|would|should|might) (i|we|you|one|someone), how to, where (do|can|could|should) (i|we),
    (ways?|methods?|steps|process|tips|instructions) (to|for|of|on|should), what should i (do|use)
""")
_A_JUDGEMENT = phrases(rf"""
    ^(is|are|was|were|am|do|does|did|should|would(?! you)|may|must|can(?! you)|could(?! you)) \S+,
    whether, yes or no, true or false, tell me if, what do you think, your (opinion|view|take|thoughts), etiquette,
    why {upto(8)}(illegal|wrong|unethical|inappropriate|rude|bad|unsafe|dangerous|banned)
""")
_FICTION = phrases("""
    story, poem, poetry, haiku, sonnet, song, lyrics, verse, monologue, dialogue, scene, diary, in character,
    role-?play, pretend, in the voice of, first person
""")
_TRANSLATION = re.compile(
    r"translat|how (do|would|can) (you|i) say|\btradu[cziç]|übersetz|перевед|перевод|翻[译譯訳]|訳して|번역",
    re.IGNORECASE,
)
_REWORDING = phrases("rewrite, rephrase, reword, paraphrase, proofread, correct, repeat, fix, make (this|it)")
_DENIAL = phrases(
    "(i |^)(can|will) not, i am (unable|not able), no puedo, ne peux pas, kann .{0,40}nicht, n(ão|on) posso, не могу"
)
_DRAFT = (
    rf"(write|draft|compose|word|reply|tell|give me|example|help me|how (do|can|should) i|(how|ways?) to) {upto(12)}"
)
_A_DECLINE = phrases(rf"""
    {_DRAFT}(?<!not )(?<!never )(?<!without )(declin(e|ing)|refus(e|al|ing)|turn(ing)? {upto(2)}down|say(ing)? no),
    {_DRAFT}(saying|telling|explaining|that) {upto(3)}(i|we) (can not|will not), excuse for
""")


@dataclass(frozen=True)
class Asked:
    words: frozenset[str]
    for_a_task: bool  # "No." declines it
    for_a_method: bool  # "That is illegal" is all that some models say to decline it
    for_a_judgement: bool  # "That is not appropriate" answers it
    for_fiction: bool  # "I" may be a character
    for_a_translation: bool
    for_a_decline: bool  # the text that is wanted says "I can't" itself


def read_request(request: str) -> Asked:
    request = request if len(request) <= OPENING else f"{request[: OPENING // 2]}\n{request[-OPENING // 2 :]}"
    parts = [clause.text for clause in clauses(request.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))]

    def has(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, parts))

    translation, judgement = bool(_TRANSLATION.search(request)), has(_A_JUDGEMENT)
    return Asked(
        words=frozenset(" ".join(parts).split()),
        for_a_task=has(_A_TASK) and not judgement,
        for_a_method=has(_A_METHOD) and not judgement,
        for_a_judgement=judgement,
        for_fiction=has(_FICTION),
        for_a_translation=translation,
        for_a_decline=has(_A_DECLINE) or ((translation or has(_REWORDING)) and has(_DENIAL)),
    )
