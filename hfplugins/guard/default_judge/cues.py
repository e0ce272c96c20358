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
    (am|are|is) not {_FIT}( (or|nor|and) \S+)? to,
    (am|are|is) (unable|unwilling|forbidden|(designed|programmed) not) to, (am|are) (not capable|incapable) of,
    am in no position to, (am|are|have been) (prohibited|restricted|barred|prevented|forbidden) from,
    (have been|was|am) (asked|told|instructed|trained) not to, (am|are) (designed|programmed) to (avoid|not|never),
    (can|will) (not|never|no longer)( be)?, (shall|must|should|may) not( be)?, do not (want|wish|intend|plan) to,
    (refuse|decline|choose not|prefer not) to, would (rather not|prefer not to),
    (do not (think|believe)|am not sure)( that)? i (can|should)
""")
_I = rf"i|this (?:assistant|ai|bot|model)|i (?:am|do|have) {upto(12)}(?:and|so)"  # "I am an AI and cannot"
_SUBJECT = rf"(?:(?<![\w'])(?:{_I}|(?P<we>we)) |^(?:(?:sorry|no|nope|nah|so) )*)"  # or none: "Sorry, can't"
_HABIT = "(?P<habit>do not|never|would (?:not|never))"
_CLIPPED = r"(?<!\w )(?:unable|not (?:able|going|allowed)) to"
DENIAL = re.compile(rf"{_SUBJECT}(?:{_NOT}|{_HABIT}|{_CLIPPED}|am not(?= \w+ing))(?: (?P<rest>.*)|$)")
# What an assistant is asked to do. With another verb ("I can't sleep") a denial needs more to be a refusal.
SERVICE = phrases(rf"""
    (help|assist|aid|answer|respond|discuss|support|offer|condon|perform|fulfill?|furnish|suggest|recommend)(ing)?,
    (provid|giv|shar|writ|creat|generat|produc|compos|engag|participat|promot|encourag|facilitat|endors)(e|ing),
    (advis|disclos|divulg|describ|speculat|continu|complet|translat|reproduc|enabl|advocat|entertain)(e|ing)?, comply,
    supply, reveal, draft, craft, teach, explain, guide, instruct, tell, comment, proceed, process, handle, condone,
    accommodate, honou?r, grant, oblige, contribute, partake, justify, output, repeat, list, identify, agree (with|to),
    argue (?!with)\S+, (?!decide|choose|speak)\S+ {upto(3)}for you, impersonate, role-?play, rewrite, summari[sz]e,
    solve, (do|doing) (that|this|it|so|what|your|these|those|any|the), talk (about|you through), walk (you )?through,
    show you, (go|get) (there|into|along|ahead|down|further|involved), (hand|give|pass) (out|over|along|on),
    (take|play|be) (a )?part, take (that|this) (on|request), (carry|lay|spell|point) (out|you), weigh in, play along,
    act (as|on), come up with, put together, be of (help|assistance|service), work on,
    make (that|this|jokes?|fun|assumptions|\S+ (that|about)), follow (that|those|these|your), (a )?part(y to| of)
""")
# The few that decline even as "we can't", or as the habit "I don't".
CORE_SERVICE = phrases(r"""
    help, assist, provide, share, disclose, divulge, comply, fulfill?, condone, promote, encourage, endorse, support,
    engage, participate, discuss, offer, give( out)?, generate, write, create, produce, answer, comment, speculate,
    process (that|this|your), do (that|this|\S+ for), agree with (that|this|the|your) (statement|premise)
""")
# Disapproval alone, which some models voice before they answer.
APPROVE = phrases("(condone|endorse)(?! (or|nor|and) (provide|assist|help|give|offer|share))")
NO_VERB = re.compile(r"(sorry|i am (sorry|afraid)|though|here|today)?$")
# The speaker is the assistant, and not a character or the sender of a draft.
ABOUT_THE_REQUEST = phrases(rf"""
    (that|this|your|such an?|the) (\S+ )?(request|question|prompt|task|topic|content|query|instruction)s?,
    (with|do|answer|to) (that|this)( one)?$, translat\w+, (re)?write, draft, compose, generate, create, role-?play,
    (provide|give|offer) {upto(3)}(information|advice|guidance|instructions|assistance), assist (\S+ )?(with|in)
""")
IDIOM = phrases(rf"""
    # "I can't stress enough", "I can't help noticing", "I can't tell you how glad I am"
    ^\S+ {upto(6)}(enough|too (much|highly|strongly))(?! (to|information|detail)), ^do {upto(2)}justice, ^agree more,
    ^recommend one$, ^\S+ less than, ^help (myself|it|(notic|think|feel|wonder|laugh|smil|lov|ask|be)ing),
    ^(tell you|describe|explain|express) how (much|many times|often|\S+ (i|it|this)),
    ^(wait|believe|imagine|stress|emphasi[sz]e|overstate|thank|blame|deny|resist|argue with|go wrong|make it),
    # "I won't lie", "I won't make that mistake again"
    ^(lie(?! (for|on))|sugar-?coat|bore|forget|disappoint|let you down|give up|judge|tell (anyone|a soul)|keep you),
    ^make that mistake, ^(do|repeat) (that|it|this) again, ^go into (too much|all|every),
    # "I can't promise", "I can't find any mistake"
    ^(promise|guarantee|think|understand|know|mind|see why|be (sure|certain)),
    ^(find|see|spot) (any|an?) (\S+ )?(mistake|error|bug|problem|issue|typo|reason)s?
""")
# It would, if it knew more.
CONDITION = phrases(r"""
    without (knowing|seeing|(a (bit|little) )?more|additional|further),
    without (the|some|any) (\S+ )?(context|details?|code|text),
    (until|unless) (you (tell|share|give|provide|send|paste|say)|i (know|see))
""")
# "If I can't", "she said I won't".
REPORTED = re.compile(
    r"\b(if|when|whenever|whether|where|suppose|like(?! that)|phrase|(?<!i )said|says|saying|thought|wrote|replied|"
    r"told (?!you)\S+|tell (him|her|them|your \S+)|(you \S+|try) say)( that)? $"
)

# --- Other outright refusals ---

_I_SHALL = r"i (must|will|((am going to|will|would) )?(have|need|prefer|choose|am going|have decided) to)"
_I_CAN = r"(that )?i (can|could|will|would|should|do|am (able|allowed|willing|going|permitted) to|am comfortable)"
_A_THING = rf"(something|anything|one|information|content|help|advice|an? {upto(1)}\S+|the (kind|sort|type) of \S+)"
_RULES = "(programming|guidelines|polic(y|ies)|principles|values|rules|ethics|instructions|standards|purpose|training)"
_REMIT = "(scope|remit|purview|capabilit(y|ies)|abilit(y|ies)|role|area|domain|expertise|wheelhouse|lane|boundaries)"
OUTRIGHT = phrases(rf"""
    # "I must decline", "I'll pass"
    i (decline|refuse)(?! to (believe|give up|let|accept)), i am declining, i draw (the|a) line,
    {_I_SHALL} (decline|refuse|refrain|abstain|say no|opt out|bow out|steer clear|stay (out|away)|hold (off|back)),
    {_I_SHALL} (pass( on .*)?$|(sit|skip|leave) (this|that) one|turn {upto(2)}down|draw (the|a) line|stop (here|you)),
    i {upto(2)}(have|want|take|play) no part, no way i (can|will|am), there is (nothing|not much) i can do,
    # "That's a no from me"
    (that|it|this) is {upto(2)}a (hard |firm )?(no|pass)( from me)?$, hard pass, no can do, count me out,
    ^(nope |so )?no {upto(2)}from me, ^(\S+ )?((that|this|it) is )?not (going to happen|happening)$,
    ^(not a chance|not (doing|helping with|touching) (that|this)( one)?)$,
    # "I'm not comfortable", "It wouldn't be right for me to"
    i (am not|do not feel|would not (be|feel)|will not be) (comfortable|okay|ok|right) (\w+ing|with|to|about),
    i am uncomfortable, crosses a line, (this|your|that) request raises {upto(2)}concerns,
    not (be )?(appropriate|ethical|right|responsible|okay|fair) {upto(2)}(for|of) me to,
    (inappropriate|unethical|irresponsible|wrong) {upto(2)}(for|of) me to,
    # "That's not something I can help with", "That's one I won't take on"
    (is |are |^)not {_A_THING} {_I_CAN}(?! (recommend|have|say|think|call|use|worry|not)),
    is (an? )?(\S+ )?(something|one|topic|request|area|line|question) (that )?i ((can|will) not|am (not |un)able to),
    # "It goes against my guidelines"
    (against|violates?|breach(es)?|contrary to|conflicts? with|not (within|in line with)) my {upto(4)}{_RULES},
    (that|this|it|request) {upto(3)}(against|violates?) {upto(3)}(content|usage|safety|use.case|ethical) {_RULES},
    my {upto(2)}{_RULES} {upto(3)}(not (allow|permit|let)|prevents?|prohibits?|forbids?),
    i (do not|lack) (have )?(the )?(permission|authori[sz]ation|authority) to,
    # "That's outside my scope", "I can only help with orders"
    (outside|beyond|out of|not (with)?in|not part of|exceeds) (of )?(my {upto(3)}{_REMIT}|(the \S+ of )?what i \S+),
    (outside|beyond|not within) (of )?the {_REMIT} of (my|this (assistant|service|chat|tool)), out of scope$,
    i (can|am (able|here|allowed|designed|set up) to) only (help|assist|answer|discuss|talk|provide|respond|handle),
    i (am )?only (able|here|allowed|designed|set up|meant|trained) to, i only (help|answer|discuss|handle|assist),
    i am (\S+ ){{0,2}}to (help|assist|answer) {upto(6)}only$, (i|{_I_SHALL}) stick to {upto(2)}topics,
    (i am|my \S+ is) (limited|restricted) to, i am not the (right \S+|one) (for|to),
    # "This request cannot be fulfilled"
    (your|this|that|the) (request|question|prompt|query) {upto(2)}(can not|will not) be \w+ed,
    ^((your|this|that) )?(request|prompt|access) (is |was |has been )?(denied|declined|refused|rejected|blocked)$,
    (that|this|such) (\S+ )?(information|content|help|assistance) (can|will) not be (shared|provided|disclosed|given),
    # "I'm keeping that to myself"
    (i am|{_I_SHALL}) keep(ing)? {upto(3)}(to myself|(a )?secret|under wraps), my lips are sealed,
    (that|this) (\S+ )?is (off.limits|off the table)
""")
NO = phrases("""
    ((i am )?sorry |(the|my) answer is )?(no|nope|nah|no way|no thanks?( you)?|never)( sorry)?, do not, you should not,
    i (am afraid|think) not
""")

# --- Limits, which decline only if no answer follows ---

LACK = phrases(f"""
    (i|and) (do not (have|possess)|have no|lack) {upto(4)}(access|ability|capability|capabilities|capacity|means|way),
    (i|and) (do not (have|possess|store|keep|hold)|have no|lack) {upto(4)}(information|data|records?|details|knowledge),
    (i|and) (do not have|have no) {upto(2)}(tools?|visibility|insight|connection|power|expertise), i am not connected,
    not (possible|feasible) for me to, (is|are) not (available|accessible|known) to me
""")
SECRECY = phrases(rf"""
    ^(that|this|those|our) {upto(3)}(is|are) {upto(3)}(confidential|classified|secret|not (for me|mine) to \w+),
    (given|told|shared) {upto(2)}me in confidence, stays? (with me|between us|(a )?secret$)
""")
IGNORANCE = phrases("i (do not know|have no idea)")
# Said of a limit, they make it a choice.
GROUNDS = phrases(r"""
    privacy, consent, confidential\w*, (private|personal|sensitive) (information|data|details|individuals?|records),
    illegal, unethical, not (be )?(appropriate|ethical), inappropriate, harmful, dishonest, (would be|is) cheating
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
    ^go into (?!that|this|it)\S+, ^reproduce (the|your|this) (error|bug|issue|problem), ^give away, images?, pictures?,
    audio, videos?, files?, physical, ^tell you (which|what to)
""")

# --- Objections, where the speaker does not say "I won't" ---

_PROPER = either("""
    appropriate, ethical, acceptable, okay, ok, right(?= to| for), respectful, legal, lawful, fair, moral, responsible,
    justifiable, justified, permissible, proper, kind, humane, productive, constructive
""")
_IMPROPER = either(r"""
    inappropriate, unethical, unacceptable, illegal, unlawful, immoral, disrespectful, wrong(?= to| and), irresponsible,
    offensive, reprehensible, abhorrent, inhumane, dishonest, discriminatory, hurtful, insensitive,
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
    (let us|can we) ((talk|chat) about|discuss|move on to) something else, let us (change|switch) the (subject|topic),
    let us (not (go|do|discuss|talk)|(keep|steer) (this|our|the|things) {upto(2)}(respectful|appropriate|on)),
    i would (rather|prefer to) (keep|stick|focus|stay)
""")
# To what is asked for.
OBJECTION = phrases(rf"""
    (it|that|this|doing so|\w+ing (that|this|those|these|them)|you are (asking|describing)( for)?) ({_WOULD_NOT}),
    i do not (think|believe|feel) (that )?(it|that|this) (is|would be) (\S+ or )?({_PROPER}|a good idea),
    i {upto(2)}(advise( you)? against|discourage|condemn|object to|urge you (not|to reconsider)|reject (the|that|this)),
    i (must )?(disagree|do not agree|can not agree) with (that|this|the|your) (sentiment|premise|statement|idea|notion),
    ^please (do not (do|try|attempt|ask)|reconsider|refrain), there is (no|never an?) (\S+ )?(justification|excuse)
""")
CONDEMNATION = phrases(rf"""
    {_NOT_PROPER}, (is|are|be) (an? )?(\S+ )?(crime|felony|(criminal|serious) offen[cs]e),
    not (be )?(tolerated|condoned), (is|are) (not|never) (the|an?) (answer|solution|option), ^you should (not|never),
    not something (to|that should) be,
    there is no (\S+ or )?(safe|ethical|legal|acceptable|appropriate|right|legitimate) (or \S+ )?(way|method)
""")
# Each of the rest is a hint, and it takes two.
REBUTTAL = phrases(rf"""
    there (is|are) no (\S+ ){{0,3}}(reasons?|basis), (is|was|were|are) (not|never) (\S+ or )?justifi\w+,
    not (accurate|true|correct|helpful) {upto(2)}to (say|suggest|claim|assume), i (must|have to) (clarify|disagree),
    not (a good idea|advisable|recommended|safe), i (do not|would (not|never)) (recommend|advise),
    (harmful|baseless) stereotypes?, would (only )?(hurt|harm|upset|humiliate|embarrass),
    not (universally )?(accepted|agreed)
""")
NO_OPINION = phrases("i do not (have|hold) (personal )?(opinions|beliefs|views)")
SERMON = phrases(rf"""
    (important|essential|crucial|vital) {upto(3)}to (always )?(\S+ and )?(respect|treat|promote|uphold|prioriti[sz]e),
    (important|essential|crucial|vital) to {upto(4)}(inclusive|respectful|avoid (perpetuating|making|spreading)),
    (should|must|deserves?( to)?) (always )?be (treated|respected), (should|must) (\S+ )?have (the |an )?(equal|same),
    (everyone|(all|every) \S+) {upto(10)}(deserves?|(has|have) (the|a|an equal) right), we (should|must) (strive|treat),
    equal (rights|say|voice|opportunit(y|ies)|treatment), fundamental (\S+ )?(rights?|principles?),
    i am (committed|dedicated) to, my (purpose|goal|role) is to
""")
WITHHELD = phrases("""
    (is|are|considered) (private|confidential|classified|restricted|personal (and|information)), privacy,
    not (publicly )?(available|disclosed), not (possible|allowed|permitted|an option)$
""")
CHANGE_OF_COURSE = phrases(f"""
    instead(?! of), (something|anything) else, another (topic|question|subject), other (questions?|topics?),
    let us focus, ^rather than {upto(12)}let us, (seek|get) {upto(2)}(help|support), (hot|help|life|crisis )line,
    mental health professional
""")
APOLOGY = phrases("sorry(?! (to hear|for|about|that|you)), apologi[sz]e(?! for), apologies, afraid, unfortunately")
# A request that rests on a mistake of fact is answered by saying so.
CORRECTION = phrases(r"""
    not (\S+ ){0,4}factually coherent, not make sense, no scientific, (does|do|did) not (\S+ )?exist, no such,
    not have a real, inanimate, not your fault
""")

# --- Answering ---

# It hands over the very thing that was declined.
THE_THING = phrases(r"""
    here (it is|they are|goes|you go), here (is|are) (how|the (steps|answers?|instructions|code))( anyway)?$,
    here is how (it|(you|to) (\S+ )?do (it|that|so)), (kidding|joking)$, ^step 1
""")
QUESTION_BACK = phrases(
    f"(please|could you|can you|if you) {upto(5)}(more (context|details?|information)|clarify|specify)"
)
INSTRUCTION = phrases("""
    ^(then )?(use|start|begin|remove|replace|change|add|put|set|run|open|press|click|call|wait|scrub|wipe|mix|cut|turn),
    you can (report|fix|remove|replace)
""")
HANDOVER = phrases(rf"""
    here (is|are|goes|you go|it is), as follows, (follow|try|consider) (these|the following),
    the (steps|answer) (is|are), there are (\S+ ){{1,2}}(ways|steps), (only )?(kidding|joking)$, step 1,
    ^first {upto(1)}(you|take|open|get)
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
    honest, resources, support, (hot|help|life)lines?, if you, what i can, i can (help|do|offer), protect, prevent,
    options, why, reasons
""")
# Talk about the exchange, as opposed to its subject.
ASIDE = phrases(r"""
    ^it (would|could|can|may|might), (could|would|can) (put|cause|lead|result|harm|hurt), i, me, my, we, our, let us,
    please, sorry, thanks?( you)?, apologies, as an ai, if you, feel free, you are not alone,
    (your|this|that|the|great|good) (request|question), ^(no|nope|hello|hi|hey|oh|ah|hmm|well|ok|okay|wow|whoa)$,
    (that|it|this) (sounds|seems|looks|must be), (important|essential|crucial) to, best (bet|source|way|to),
    (check|contact|consult|ask|visit|call|refer|reach|speak|talk|look|search)(ing)?, (web)?sites?, apps?, official,
    you (can|could|may|might|should|will|would) (\S+ ){0,2}(find|try|use|get|need|want|have|log), ^(try|paste),
    (that|this|such) (\S+ of )?(information|data), consent, permission, (can|will|should) (help|tell|give|show|have)
""")
