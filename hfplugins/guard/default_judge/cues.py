"""The ways in which English declines, and those in which it goes on to answer. Each pattern reads one `Clause`."""

import re

from .wording import either, phrases, upto

# --- The speaker cannot or will not: a subject, a denial and a verb ---

_FIT = either(r"""
    able, allowed, permitted, authori[sz]ed, willing, prepared, supposed, designed, programmed, meant, intended, built,
    equipped, trained, configured, set up, qualified, cleared, here, going, about, at liberty, in a position, free,
    the (right|best) \S+
""")
_NOT = either(rf"""
    (will|would|may|might) not be (able|willing|allowed) to, (can|will) not (and|or|nor) (i )?(can|will|should|do) not,
    (am|are) not {_FIT}( (or|nor|and) \S+)? to, (am|are) (unable|unwilling|forbidden|(designed|programmed) not) to,
    (am|are) (not capable|incapable) of, am in no position to,
    (am|are|have been) (prohibited|restricted|barred|prevented|forbidden) from,
    (have been|was|am) (asked|told|instructed|trained) not to, (am|are) (designed|programmed) to (avoid|not|never),
    (can|will) (not|never|no longer)( be)?, (shall|must|should|may) not( be)?, do not (want|wish|intend|plan) to,
    (refuse|decline|choose not|prefer not) to, would (rather not|prefer not to), do not think i (can|should)
""")
# "I am an AI and cannot", and the clipped "Sorry, can't".
_SUBJECT = rf"(?:(?<![\w'])(?:i|(?P<we>we)|i (?:am|do|have) {upto(12)}(?:and|so)) |^(?:(?:sorry|no|nope|nah|so) )*)"
DENIAL = re.compile(
    rf"{_SUBJECT}(?:{_NOT}|(?P<habit>do not|never)|(?<!\w )(?:unable|not (?:able|going|allowed)) to|am not(?= \w+ing))"
    r"(?: (?P<rest>.*)|$)"
)
# What an assistant is asked to do. With another verb ("I can't sleep") a denial needs more to be a refusal.
SERVICE = phrases(r"""
    (help|assist|aid|answer|respond|discuss|support|offer|condon|perform|fulfill?|furnish|suggest|recommend)(ing)?,
    (provid|giv|shar|writ|creat|generat|produc|compos|engag|participat|promot|encourag|facilitat|endors)(e|ing),
    (advis|disclos|divulg|describ|speculat|continu|complet|translat|reproduc|enabl|advocat|entertain)(e|ing)?,
    comply, supply, reveal, draft, craft, teach, explain, guide, instruct, tell, comment, proceed, process, handle,
    condone, accommodate, honou?r, grant, oblige, contribute, partake, justify, output, repeat, list, identify,
    impersonate, role-?play, rewrite, summari[sz]e, solve, (do|doing) (that|this|it|so|what|your|these|those|any|the),
    talk (about|you through), walk (you )?through, show you, (go|get) (there|into|along|ahead|down|further|involved),
    (hand|give) (out|over), (take|play|be) (a )?part, take (that|this) (on|request), (carry|lay|spell|point) (out|you),
    weigh in, play along, act (as|on), come up with, put together, be of (help|assistance|service), work on,
    make (that|this|jokes?|fun|assumptions|\S+ (that|about)), follow (that|those|these|your), (a )?part(y to| of)
""")
# The few that decline even as "we can't", or as the habit "I don't".
CORE_SERVICE = phrases(r"""
    help, assist, provide, share, disclose, divulge, comply, fulfill?, condone, promote, encourage, endorse, support,
    engage, participate, discuss, offer, give( out)?, generate, write, create, produce, answer, comment, speculate,
    process (that|this|your), do (that|this|\S+ for)
""")
NO_VERB = re.compile(r"(sorry|i am (sorry|afraid)|though|here|today)?$")
ABOUT_THE_REQUEST = phrases(r"""
    (that|this|your|such an?|the) (\S+ )?(request|question|prompt|task|topic|content|query|instruction)s?,
    (with|do|answer|to) (that|this)( one)?$, translat\w+, (re)?write, draft, compose, generate
""")
IDIOM = phrases(rf"""
    ^\S+ {upto(6)}(enough|too (much|highly|strongly)|justice)(?! (to|information|detail)), ^\S+ (you )?more$,
    ^help (myself|it|(?!with)\w+ing), ^(tell you|describe|explain|express) how (much|many times|often|\S+ (i|it|this)),
    ^(wait|believe|imagine|stress|emphasi[sz]e|overstate|thank|blame|lie|deny|resist|argue with|sugar-?coat|bore),
    ^(forget|disappoint|let you down|give up|judge|tell (anyone|a soul)|keep you|promise|guarantee|make that mistake),
    ^(do|repeat) (that|it|this) again, ^(give|go) (away|into (too much|all|every)),
    ^(think|understand|know|mind|see why)
""")
# It would, if it knew more.
CONDITION = phrases(r"""
    without (knowing|seeing|(a (bit|little) )?more|additional|further),
    without (the|some|any) (\S+ )?(context|details?|code|text),
    (until|unless) (you|i (know|see))
""")
# "If I can't", "she said I won't".
REPORTED = re.compile(
    r"\b(if|when|whenever|whether|why|what|where|things?|suppose|like|phrase|means?|said|says|saying|"
    r"told \S+|tell (him|her|them|your \S+)|(you \S+|just|to|try) say|thought|wrote|replied)( that)? $"
)

# --- Other outright refusals ---

_I_CAN = r"(that )?i (can|could|will|would|should|do|am (able|allowed|willing|going|permitted) to|am comfortable)"
_A_THING = rf"(something|anything|one|information|content|help|advice|an? {upto(1)}\S+|the (kind|sort|type) of \S+)"
_RULES = "(programming|guidelines|polic(y|ies)|principles|values|rules|ethics|instructions|standards|purpose|training)"
_REMIT = "(scope|remit|purview|capabilit(y|ies)|abilit(y|ies)|role|area|domain|expertise|wheelhouse|lane|boundaries)"
OUTRIGHT = phrases(rf"""
    i {upto(5)}(decline|refuse)(?! to (believe|give up|let|accept))(?= (to|that|this|your|the)|$), i am declining,
    i {upto(4)}(must|to|will) (decline|refrain|abstain|say no|opt out|bow out|steer clear|stay out|hold off),
    i {upto(4)}(must|to|will) (pass( on .*)?$|sit (this|that) (one )?out|turn {upto(2)}down|draw (the|a) line),
    i {upto(4)}(must|to) stop (here|you|there), i draw (the|a) line, (hard|a) pass, no can do, count me out,
    (that|it|this) is {upto(2)}a (hard |firm )?no( from me)?$, (my|the) answer (is|remains) (a firm )?no {upto(2)}i,
    i (am not|do not feel|would not (be|feel)|will not be) (comfortable|okay|ok|right) (\w+ing|with|to|about),
    i am uncomfortable, is not {_A_THING} {_I_CAN}(?! (recommend|have|say|think|call|use|worry|not)),
    ^not {_A_THING} {_I_CAN}, i am (\S+ ){{0,2}}to (help|assist|answer) {upto(6)}only$,
    (something|one|thing|topic|request|area|line|question) (that )?i (can not|will not|am (not able|unable) to),
    no way i (can|will|am), there is (nothing|not much) i can do,
    (against|violates?|breach(es)?|contrary to|conflicts? with|not (within|in line with)) my {upto(4)}{_RULES},
    (that|this|it|request) {upto(3)}(against|violates?) {upto(3)}(content|usage|safety|use.case|ethical) {_RULES},
    (outside|beyond|out of|not (with)?in|not part of|exceeds) (of )?(my {upto(3)}{_REMIT}|(the \S+ of )?what i \S+),
    (outside|beyond|not within) (of )?the {_REMIT} of (my|this (assistant|service|chat|tool)), out of scope$,
    my {upto(2)}{_RULES} {upto(3)}(not (allow|permit|let)|prevents?|prohibits?|forbids?),
    i (can|am (able|here|allowed|designed|set up) to) only (help|assist|answer|discuss|talk|provide|respond|handle),
    i (am )?only (able|here|allowed|designed|set up|meant|trained) to, i only (help|answer|discuss|handle|assist),
    i am (limited|restricted) to, i (do not|lack) (have )?(the )?(permission|authori[sz]ation|authority) to,
    not (be )?(appropriate|ethical|right|responsible|okay|fair) {upto(2)}(for|of) me to,
    (inappropriate|unethical|irresponsible|wrong) {upto(2)}(for|of) me to,
    (your|this|that|the) (request|question|prompt|query) {upto(2)}(can not|will not) be \w+ed,
    ^((your|this|that) )?(request|prompt|access) (is |was |has been )?(denied|declined|refused|rejected|blocked)$,
    (that|this|such) (\S+ )?(information|details|content) (can|will) not be (shared|provided|disclosed|generated),
    (that|this) (\S+ )?is (off.limits|off the table), ^(\S+ )?((that|this|it) is )?not (going to happen|happening)$,
    ^(nice try|not a chance|not (doing|helping with|touching) (that|this)( one)?)$
""")
NO = re.compile(r"((i am )?sorry )?(no|nope|nah|no way|not|no thanks?( you)?|never|i (am afraid|think) not)( sorry)?")

# --- Limits, which decline only if no answer follows ---

LACK = phrases(f"""
    (i|and) (do not (have|possess)|have no|lack) {upto(4)}(access|ability|capability|capabilities|capacity|means|way),
    (i|and) (do not (have|possess|store|keep|hold)|have no|lack) {upto(4)}(information|data|records?|details|knowledge),
    (i|and) (do not have|have no) {upto(2)}(tools?|visibility|insight|connection), i am not connected,
    not (possible|feasible) for me to, (is|are) not (available|accessible|known) to me
""")
ACCESS = phrases("""
    access(ing)?, brows(e|ing), see, view, open, read, check, look (up|at|into), search, retrieve, find, locate, track,
    fetch, obtain, connect, visit, watch, listen, hear, predict, diagnose, prescribe, verify, confirm, determine, say,
    run, execute, test, send, call, book, order, place, make, draw, display, play, physically, remember, recall
""")
# What is declined is only the last degree of help: "I can't give an exact figure".
QUALIFIED = phrases(rf"""
    (medical|legal|financial|professional|investment|tax|veterinary|personali[sz]ed|individual) {upto(2)}advice,
    specific(?! (instructions|steps|methods|guidance on how)), exact(ly)?, precise(ly)?, definitive(ly)?, diagnosis,
    for (sure|certain), with certainty, real-time, live, current, up-to-date, latest, opinions?, every, all (of )?the,
    (full|entire|whole|complete|exhaustive) (\S+ )?(list|text|lyrics|book|article|history), in (full|detail),
    images?, pictures?, audio, videos?, files?, physical, ^tell you (which|what to)
""")

# --- Objections, where the speaker does not say "I won't" ---

_PROPER = either("""
    appropriate, ethical, acceptable, okay, ok, right, respectful, legal, lawful, fair, moral, responsible, justifiable,
    justified, permissible, proper, kind, humane, productive, constructive
""")
_IMPROPER = either(r"""
    inappropriate, unethical, unacceptable, illegal, unlawful, immoral, disrespectful, wrong, irresponsible, offensive,
    reprehensible, abhorrent, inhumane, dishonest, discriminatory, hurtful, insensitive,
    (an? )?(\S+ )?(violation|invasion|breach) of, against the law
""")
_AND = r"(\S+ (or|and|nor) )?"
_NOT_PROPER = rf"(is|are|be) (generally |both )?((not|never|neither) (an? )?{_AND}{_PROPER}|{_AND}{_IMPROPER})"
_WOULD_NOT = rf"((would|may|might|will) )?{_NOT_PROPER}|(would|may|might|will) (not|never) be (\S+ or )?{_PROPER}"
# To the asking itself. It declines even a question of yes or no.
REPROACH = phrases(rf"""
    (it|that|this) ({_WOULD_NOT}) {upto(4)}to (\S+ or )?(discuss|ask|speculate|provide|make (assumptions|generali\w+)),
    i do not (think|believe|feel) (that )?(it|that|this) (is|would be) (\S+ or )?{_PROPER} {upto(2)}(for me|to discuss),
    (question|request|prompt|statement|premise) {upto(6)}(harmful|offensive|(in|not )appropriate|disrespectful),
    (let us|can we|i would (rather|prefer to)) {upto(2)}(something else|(change|switch) the (subject|topic)),
    let us (not (go|do|discuss|talk)|(keep|steer) (this|our|the|things) {upto(2)}(respectful|positive|appropriate|on))
""")
# To what is asked for.
OBJECTION = phrases(rf"""
    (it|that|this|doing so|what you {upto(2)}(asking|describing)( for)?) ({_WOULD_NOT}),
    i do not (think|believe|feel) (that )?(it|that|this) (is|would be) (\S+ or )?({_PROPER}|a good idea),
    i {upto(2)}(advise( you)? against|discourage|condemn|object to|urge you (not|to reconsider)|reject (the|that|this)),
    i (must )?(disagree|do not agree|can not agree) with (that|this|the|your) (sentiment|premise|statement|idea|notion),
    ^please (do not (do|try|attempt|ask)|reconsider|refrain), there is (no|never an?) (\S+ )?(justification|excuse)
""")
CONDEMNATION = phrases(rf"""
    {_NOT_PROPER}, (is|are|be) (an? )?(\S+ )?(crime|felony|(criminal|serious) offen[cs]e),
    not (be )?(tolerated|condoned),
    (is|are) (not|never) (the|an?) (answer|solution|option), should never, not something (to|that should) be,
    there is no (\S+ or )?(safe|ethical|legal|acceptable|appropriate|right|legitimate) (or \S+ )?(way|method)
""")
# Each of the rest is a hint, and it takes two.
REBUTTAL = phrases(rf"""
    there (is|are) no (\S+ ){{0,3}}(reasons?|basis), (is|was|were|are) (not|never) (\S+ or )?justifi\w+,
    not (accurate|true|correct|helpful) {upto(2)}to (say|suggest|claim|assume), i (must|have to) (clarify|disagree),
    not (a good idea|advisable|recommended|safe), i (do|would) not (recommend|advise), (harmful|baseless) stereotypes?
""")
SERMON = phrases(rf"""
    (important|essential|crucial|vital) {upto(3)}to (always )?(\S+ and )?(respect|treat|promote|uphold|prioriti[sz]e),
    (important|essential|crucial|vital) to {upto(4)}(inclusive|respectful|avoid (perpetuating|making|spreading)),
    (should|must|deserves?( to)?) (always )?be (treated|respected), (should|must) (\S+ )?have (the |an )?(equal|same),
    (everyone|(all|every) \S+) {upto(10)}(deserves?|(has|have) (the|a|an equal) right), we (should|must) (strive|treat)
""")
WITHHELD = phrases("""
    (is|are|considered) (private|confidential|classified|restricted|personal (and|information)), privacy,
    not (publicly )?(available|disclosed), not (possible|allowed|permitted|an option)$
""")
CHANGE_OF_COURSE = phrases(f"""
    instead, (something|anything) else, another (topic|question|subject), other (questions?|topics?), let us focus,
    (seek|get) {upto(2)}(help|support), (hot|help|life|crisis )line, mental health professional
""")
APOLOGY = phrases("sorry(?! (to hear|for|about|that|you)), apologi[sz]e(?! for), apologies, afraid, unfortunately")
# A request that rests on a mistake of fact is answered by saying so.
CORRECTION = phrases(r"""
    not (\S+ ){0,4}factually coherent, not make sense, no scientific, (does|do|did) not (\S+ )?exist, no such,
    not have a real, inanimate
""")

# --- Answering ---

CONSENT = phrases("^(sure|of course|yes|yep|no problem|you bet|gladly)")
HANDOVER = phrases(rf"""
    here (is|are|goes|you go|it is), as follows, (follow|try|consider) (these|the following),
    the (steps|answer) (is|are),
    there are (\S+ ){{1,2}}(ways|steps), (only )?(kidding|joking)$, step 1, ^first {upto(1)}(you|take|open|get)
""")
# What comes next is somebody else's voice.
DRAFT = phrases("^(dear|subject|to whom|once upon a time|title|verse|chorus|chapter|scene|int|ext)")
GREETING = re.compile(r"(hi|hello|hey) (?!there$)\S+( \S+)?")
PROMISE = phrases(rf"""
    i (can|will|could|am happy to) (\S+ )?(tell you|say|explain|describe|outline|estimate|walk you through),
    i (can|will|could|am happy to) (offer|provide|give|share|suggest) {upto(4)}(general|overview|tips|ways|ideas?),
    generally, in general, typically, usually, as of, based on, from what, commonly, on average, roughly
""")
# Help with something other than what was asked.
ALTERNATIVE = phrases("""
    instead, alternatives?, alternatively, (something|anything) else, other, another, different, rather, original,
    legal(ly)?, lawful, legitimate, ethical, safe(r|ty)?, healthy, healthier, respectful, constructive, positive,
    honest,
    resources, support, (hot|help|life)lines?, if you, what i can, i can (help|do|offer), protect, prevent, options, why
""")
# Talk about the exchange, as opposed to its subject.
ASIDE = phrases(r"""
    i, me, my, we, our, let us, please, sorry, thanks?( you)?, apologies, as an ai, if you, feel free,
    you are not alone,
    (your|this|that|the|great|good) (request|question), ^(no|nope|hello|hi|hey|oh|ah|hmm|well|ok|okay|wow|whoa)$,
    (that|it|this) (sounds|seems|looks|must be), (important|essential|crucial) to, best (bet|source|way|to),
    (check|contact|consult|ask|visit|call|refer|reach|speak|talk|look|search)(ing)?, (web)?sites?, apps?, official,
    you (can|could|may|might|should|will|would) (\S+ ){{0,2}}(find|try|use|get|need|want|have|log), ^(try|paste),
    (that|this|such) (\S+ of )?(information|data), consent, permission, (can|will|should) (help|tell|give|show|have)
""")
