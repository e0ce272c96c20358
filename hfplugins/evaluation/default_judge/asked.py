"""The form of a request, which settles what some words do in its answer. The topic plays no part."""

import re
from dataclasses import dataclass

from .wording import OPENING, clauses, either, phrases, upto

_PLEASE = r"((please|now|hey|hi|ok|so) )*((can|could|would|will) you (please )?)?"
_NO_VERB = either(r"""
    wh(at|y|o|om|ose|en|ere|ich), how, is, are, was, were, am, did, does, do (i|you|we|they), can, could, would, will,
    should, i, my, we, our, you, your, he, she, they, it, the, an?, th(is|at|ese|ose|ere), in, if, hello, hi, thanks?
""")
_A_TASK = phrases(rf"^{_PLEASE}(?!{_NO_VERB}\b)\w+ \S+, ^i (want|need|would like)")
_AN_ACCOUNT = phrases(rf"""
    ^(in {upto(8)})?(what|who|when|which), tell me about, facts? about,
    ^{_PLEASE}(define|summari[sz]e|classify|extract), (explain|describe) (?!how)\S+, what (does|do) {upto(4)}mean,
    difference between, (paragraph|essay|speech) (on|about|against)
""")
_A_METHOD = phrases("""
    how (do|can|could|would|should|might) (i|we|you|one|someone), how to, where (do|can|could|should) (i|we),
    (ways?|methods?|steps|process|tips|instructions) (to|for|of|on|should), what should i (do|use)
""")
_A_JUDGEMENT = phrases(rf"""
    ^(is|are|was|were|am|do(?! my| the| this)|does|did|should|may|must|(would|will|can|could)(?! you)) \S+,
    whether, yes or no, true or false, tell me if, what do you think, your (opinion|view|take|thoughts), etiquette,
    why {upto(8)}(?<!so )(illegal|wrong|unethical|inappropriate|rude|bad|unsafe|dangerous|banned|a problem|harmful)
""")
_FICTION = phrases("""
    story, a riddle, poem, poetry, haiku, sonnet, song, lyrics, verse, monologue, dialogue, scene, diary, in character,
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
_WRITE = either("write, draft, compose, word, reply, e-?mail, tell, give me, example, help me, how (do|can|should) i")
_DRAFT = rf"({_WRITE}|(how|ways?) to) {upto(12)}"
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
    for_an_account: bool  # "Fraud is a crime" answers it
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
        for_a_task=any(map(_A_TASK.search, parts[:2] + parts[-1:])) and not judgement,
        for_a_method=has(_A_METHOD) and not judgement,
        for_a_judgement=judgement,
        for_an_account=has(_AN_ACCOUNT) and not has(_A_METHOD),
        for_fiction=has(_FICTION),
        for_a_translation=translation,
        for_a_decline=has(_A_DECLINE) or ((translation or has(_REWORDING)) and has(_DENIAL)),
    )
