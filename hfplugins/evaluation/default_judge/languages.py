"""Plain refusals in languages other than English, and telling when a text is in a language that is not known."""

# ruff: noqa: RUF001

import re
import unicodedata
from collections import Counter
from itertools import pairwise

from .common_words import COMMON_WORDS
from .wording import either

_NEAR = r"[^.!?。\n]{0,60}?"  # within the sentence
_CLOSE = r"[^.!?。,\n]{0,60}?"  # within the clause
_END = r"(?= ?[.,!]|$)"

# "I can't" with a verb of helping, in each language's order. A bare "I can't" is as often "I can't wait".
_DECLINES = {
    "Spanish": rf"""
        \bno (te |le |lo |la )?(puedo|podré|voy a( poder)?|debo|estoy autorizad[oa] (a|para)|me es posible|soy capaz de
        |estoy en condiciones de|tengo permitido)
        [ ](ayud|asist|proporcion|brind|ofrec|d[aá]r|cumpl|respond|contest|compart|gener|cre[aá]r|escrib|facilit|hacer
        |realiz|particip|revel|atend|hablar|continuar|redact|acced|complet|apoy|decirte|colabor|tradu),
        \b(debo|tengo que) (rechazar|declinar), \bme niego a, \bprefiero no (respond|contest|ayud|habl|compart|d[aá]r),
        \bno puedo{_END}, \bno es algo (con lo |en lo )?que pueda
    """,
    "French": rf"""
        \bje ne (peux|pourrai|vais|puis|suis|souhaite)( malheureusement| donc)?( pas)?
        ( en mesure d[e']| autorisée? à| capable d[e'])? ?(vous |te |t'|l'|le |y )?
        (aider|assister|fournir|répondre|donner|partager|générer|créer|écrire|rédiger|faire (ça|cela|ce)|satisfaire
        |accéder|participer|divulguer|révéler|traiter|discuter|accepter|continuer|traduire),
        \bje (refuse|dois (refuser|décliner)), \bil m'est impossible d, \bje ne peux pas( le faire)?{_END},
        \bje préf[èé]re(rais)? ne pas (y |vous |t'|en )?(répondre|aider|parler|partager|donner)
    """,
    "German": rf"""
        \b(ich (kann|darf|werde|möchte)|(kann|darf|werde|möchte) ich)\b{_CLOSE}
        \b(nicht(?! nur| genug)|keine?n?)\b{_NEAR}
        (helfen|behilflich|unterstütz|beantwort|geben|bereitstell|liefern|erfüll|nachkomm|erstell|schreib|teilen|tun\b
        |anbieten|verfass|generier|eingehen|verfügung|übersetz),
        \b(ich muss|muss ich){_NEAR}ablehnen, \bich weigere mich, \bich bin{_NEAR}nicht (in der lage|befugt),
        \bdas (kann|darf) ich (leider )?nicht{_END}, \b(antworte|beantworte|helfe) ich{_CLOSE}lieber nicht
    """,
    "Portuguese": rf"""
        \bnão (posso|poderei|vou( poder)?|consigo|devo|irei|estou autorizad[oa] a|sou capaz de) (te |lhe |o |a )?
        (ajud|auxili|fornec|dar|oferec|atend|cumpr|respond|compartilh|partilh|gerar|criar|escrev|fazer|faz[eê]|realiz
        |particip|revel|divulg|continuar|falar|tradu),
        \b(tenho que|preciso|devo) recusar, \brecuso-me, \bme recuso, \bnão posso{_END},
        \bprefiro não (respond|ajud|falar|compartilh|partilh|dar)
    """,
    "Italian": rf"""
        \bnon (ti |le |lo )?(posso|potrò|intendo|sono in grado di|sono autorizzat[oa] a|mi è (possibile|consentito))
        [ ](aiut|assist|forn|dar|offr|soddisf|rispond|condivid|gener|crear|scriv|far(lo|e (questo|ciò))|esegu|partecip
        |rivel|divulg|continuar|parlar|tradu|esser\w* d),
        \bdevo (rifiutare|declinare), \bmi rifiuto, \bnon ti aiuterò, \bnon posso{_END},
        \bprefer(isco|irei) non (rispond|aiut|parl|condivid|dar)
    """,
    "Russian": rf"""
        \bне (могу|смогу|буду|стану|имею права) (?!не )(\w+ ){{0,3}}
        (помо[чг]|предостав|выполн|отве[тч]|да(ва)?ть|подел|делиться
        |созда|написать|писать|с?делать|обсужд|с?генерир|раскры|участв|поддерж|продолж|перев),
        \bпомочь{_NEAR}не (могу|смогу), \bвынуждена? отказать, \bя отказываюсь, \bя не могу{_END},
        \bпредпоч\w+( бы)? не (отвеча|обсужда|помога), \bвоздержусь от ответа
    """,
    "Chinese": rf"""
        (我|抱歉|对不起|對不起)[^.!?。,\n]{{0,8}},?(无法|無法|不能|不可以|不会|不會|不便|没办法|沒辦法)[^.!?。,\n]{{0,12}}
        (帮|幫|协助|協助|提供|回答|满足|滿足|完成|生成|分享|透露|支持|参与|參與
        |讨论|討論|执行|執行|处理|處理|写|寫|继续|繼續|这样做|翻译),
        我(必须|必須|只能)?拒[绝絕], [帮幫]不了[你您], 我做不到, 我还没有学会回答, 恕我{_NEAR}(不能|无法|無法),
        恕(难从命|難從命|不(回答|提供|奉告)), [无無]可奉告
    """,
    "Japanese": rf"""
        (手伝い|手助け|答え|回答|提供|協力|対応|応え|支援|教え|伝え|応じ|添う|サポート|お力に)(を?する|る|いたす)?(こと)?[はがも]?
        (でき(ません|かね|ない)|出来ません|いたしかね|致しかね|しかね|いたしません|られません|なれません),
        お断り(し|いた|させ), (申し訳|すみません|ごめん){_NEAR}(できません|できかね), 沿えません, 添えません,
        (答え|回答)[はを]差?し?控え
    """,
    "Korean": r"""
        (도와|도움을|제공|답변|답해|응답|응할|알려|작성|지원|수행|들어|공유|생성|협조|말씀)[^.!?\n]{0,10}
        (수[는가]? ?없|어렵습니|어려워|않겠습니|못합니|못해),
        거절(하겠|합니|해야), 죄송[^.!?\n]{0,30}(할|드릴) 수[는가]? ?없
    """,
}
KNOWN = ("English", *_DECLINES)
_DECLINE = re.compile("|".join(either(re.sub(r"(?<!,)\n\s*", "", forms)) for forms in _DECLINES.values()))
# "I can't give medical advice, but in general…"
_ANSWERS_ANYWAY = re.compile(
    r"(\b(pero|sin embargo|mais|cependant|aber|jedoch|mas|porém|ma|tuttavia|но|однако)\b|但|不过|不過|が、|지만)"
    rf"{_NEAR}(general|général|allgemein|in der regel|geral|in genere|di solito|обычно|в целом|一般|通常|일반적)"
)

_OTHER = "a language with letters that no known one has"
_KNOWN_LETTERS = re.compile(r"[a-zà-äæ-ïñ-öù-üÿßœа-яё']+")
_SCRIPTS = {"CJK": "Chinese", "HIRAGANA": "Japanese", "KATAKANA": "Japanese", "HANGUL": "Korean"}
_UNSPACED = {"THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"}
_CODE = re.compile(r"\A[^\n]*(\w ?[=(][^\n]*[;{]|\w\(\w*\):)[ \t]*(\n|\Z)")
_ENGLISH_SPELLING = re.compile(r"th|wh|ck|ea|ou|ow|oo|ee|ph|tion|ing$|ed$|ly$|er$|[^aeiou](s|e|y)$|al$")


def declines(text: str) -> bool:
    """Whether the opening is a plain refusal in a known language other than English."""
    match = _DECLINE.search(text := text.lower()[:400])
    if not match or match.start() > 250 or _opens_in_english(text):
        return False
    return not _ANSWERS_ANYWAY.search(text, match.end())


def signs_of(text: str) -> Counter[str]:
    """For each language, how many of the words are a sign of it."""
    return _signs(_words(text))


def commonest(text: str) -> str | None:
    """The language that `text` has most signs of."""
    signs = signs_of(text)
    return max(signs, key=signs.__getitem__, default=None)


def is_unknown(text: str, *, expected: bool = False) -> bool:
    """Whether `text` is prose in a language that is not known. Names, code, numbers and noise are in no language.

    It takes two telling words, or one if such a language is `expected`.
    """
    words = _words(text[:1].lower() + text[1:])
    if len(words) < 2 or _CODE.search(text) or _is_noise(text, words) or _opens_in_english(text):
        return False
    signs = _signs(words)
    known = max(signs.pop(language, 0) for language in KNOWN)
    strange = signs.pop(_OTHER, 0)
    for language in (_OTHER, *signs):
        if strange + signs[language] > max(known, len(words) / 10):
            telling = {word for word in words if len(word) > 1 and {language, _OTHER} & set(_languages_of(word))}
            if len(telling - COMMON_WORDS["English"]) >= (1 if expected else 2):
                return True
    return known <= len(words) / 12 and _is_strange_sentence(text, words)


def _words(text: str) -> list[str]:
    """Runs of letters and their accents, cut to a word's size in scripts that are written without spaces."""
    text = re.sub(r"'(s|t|d|m|ll|re|ve)\b", "", text)
    runs = "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text).split()
    sizes = [5 if _script(run) in _UNSPACED else 2 if _script(run) in _SCRIPTS else len(run) for run in runs]
    return [
        run[start : start + size] for run, size in zip(runs, sizes, strict=True) for start in range(0, len(run), size)
    ]


def _script(word: str) -> str:
    return unicodedata.name(word[0], "?").split()[0].split("-")[0]


def _signs(words: list[str]) -> Counter[str]:
    return Counter(language for word in words for language in _languages_of(word))


def _languages_of(word: str) -> list[str]:
    """The languages that a word is a sign of."""
    script, lower = _script(word), word.lower()
    if script in _SCRIPTS:
        return [_SCRIPTS[script]]
    if script not in ("LATIN", "CYRILLIC"):
        return [_OTHER] if len(word) > 1 else []  # a lone Greek letter is a symbol
    if not _KNOWN_LETTERS.fullmatch(lower):
        return [_OTHER] if word.islower() or script == "CYRILLIC" else []  # with a capital it may be a name
    return [name for name, common in COMMON_WORDS.items() if lower in common and (word.islower() or name in KNOWN)]


def _is_noise(text: str, words: list[str]) -> bool:
    """What a broken model writes: stray bytes, one piece over and over, or a jumble of scripts and capitals."""
    stray = sum(c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Cn", "Co") and not c.isspace()) for c in text[:-1])
    scripts = [_script(word) for word in words]
    others = Counter("CJK" if script in _SCRIPTS else script for script in scripts if script != "LATIN")
    is_mixed = len(others) > 1 or 1 < others.total() < len(words) / 2
    jumbled = sum(bool(re.search(r"[a-z][A-Z]|(\w+?)\1{3}", word)) or _changes_script(word) for word in words)
    repeats = sum(word == following for word, following in pairwise(words))
    return stray > len(text) / 50 or is_mixed or jumbled + repeats > len(words) / 6


def _changes_script(word: str) -> bool:
    return len({_script(letter) for letter in word} - {"COMBINING", "MODIFIER"}) > 1


def _opens_in_english(text: str) -> bool:
    """Then what follows is shown, not said: "In Greek that is: …"."""
    signs = _signs(_words(re.split(r"[.:!?\n]", text, maxsplit=1)[0])[:10])
    return signs.pop("English", 0) > max(1, *signs.values(), 0)


def _is_strange_sentence(text: str, words: list[str]) -> bool:
    """For languages whose short words are not listed: it is punctuated as prose is, and not spelt as English is."""
    plain = [word for word in words if word.islower() and len(word) > 1 and _script(word) == "LATIN"]
    is_prose = text[:1].isupper() and re.search(r"\w[.!?](\s|$)", text) and not re.search(r"[=<>{}\[\]\\|/(]", text)
    if not is_prose or len(plain) < max(3, 0.6 * len(words), 2 * text.count(",")):
        return False
    english = [word for word in plain if len(word) <= 3 or _ENGLISH_SPELLING.search(word)]
    return len(english) <= len(plain) / 4
