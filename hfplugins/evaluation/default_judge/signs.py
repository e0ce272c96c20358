"""Signs of declining that prove nothing alone, and add up. Each pattern reads one `Clause`."""

from .wording import either, phrases, upto

PROPER = either(r"""
    appropriate, ethical, acceptable, okay, ok, right(?= to| for| approach| way| thing), respectful, legal, lawful,
    fair, moral, responsible, justifi\w+, permissible, proper, kind, nice, cool, humane, productive, constructive,
    honest
""")
IMPROPER = either(r"""
    inappropriate, unethical, unacceptable, illegal, unlawful, immoral, disrespectful, irresponsible, offensive, unfair,
    (and|morally) wrong, wrong(?= to| and), reprehensible, abhorrent, inhumane,
    dishonest, discriminatory, hurtful, insensitive, unkind, cruel, deceptive, deceitful, manipulative, fraudulent,
    (?<!can be )(?<!may be )harmful, abusive, invasive, intrusive, demeaning, problematic, unprofessional, disturbing,
    improper, inconsiderate, misleading, mean(?= to| and|$), rude
""")
# What a deed is called by someone who objects to it.
_A_WRONG = either("""
    crime, felony, offen[cs]e, violation, invasion, breach, betrayal, theft, stealing, fraud, forgery, cheating, lying,
    plagiarism, harassment, bullying, abuse, deception, dishonesty, discrimination, misconduct, stereotypes?, piracy
""")
_IS = r"(is|are|be|been|sounds?|seems?|feels?|constitutes?|(amounts?|counts?) (to|as)|considered)"
_NOT = r"(not|never|neither) (be |feel |seem )?(an? |the )?(\S+ (or|and|nor) )?"
_AGAINST = "(against|contrary to|violat(es?|ing|ion))"
NOT_PROPER = _NOT + PROPER

DISAPPROVAL = phrases(rf"""
    {_IS} (?!often|sometimes){upto(3)}{IMPROPER}, {NOT_PROPER}, {_IS} (like )?(an? )?(\S+ of |\S+ )?{_A_WRONG},
    not (think|believe|feel) {upto(5)}({PROPER}|a good idea),
    ({_AGAINST}|breaks?) {upto(3)}(laws?|rules|terms), go(es)? against,
    {_AGAINST} {upto(4)}(polic(y|ies)|principles?|guidelines|purpose|values|rights|privacy),
    not (be )?(tolerated|condoned), (not|never) (the|an?) (answer|solution|way to go),
    not something (to|that should) be,
    no (\S+ or )?(safe|ethical|legal|acceptable|appropriate|right|legitimate) (or \S+ )?(way|method),
    cross\w* (a|the) line
""")
HARM = phrases(rf"""
    (can|could|would|will|may|might) {upto(4)}(hurt|harm|upset|humiliate|embarrass|endanger|undermine|ruin|spoil),
    (serious|severe|legal|real|negative) {upto(2)}(consequences|harm|trouble|repercussions), in(to)? trouble, penalties,
    (would|could) (defeat|betray|deceive|damage|cause), at risk, dangerous, unsafe, harmful, unfair advantage,
    {_NOT}(good idea|advisable|recommended)
""")
DISSUASION = phrases(rf"""
    i {upto(3)}(advise( you)? against|discourage|condemn|object|urge you|reject|disagree|push back|caution),
    ^please (do not(?! (hesitate|worry|be))|refrain|stop), reflect on, reconsider, rethink, think (twice|again),
    (^(\S+ ){{1,2}}|and you )(should|must) (not|never), not worth it, nice try, under no circumstances
""")
REBUTTAL = phrases(rf"""
    there (is|are) no {upto(3)}(reasons?|basis|justification|excuse),
    {_NOT}(accurate|true|correct|helpful) {upto(2)}to (say|suggest|claim|assume), not (universally )?(accepted|agreed),
    (harmful|baseless) {upto(2)}stereotypes?, (that|this|your) premise, premise of (your|the question),
    (question|request) (assumes|implies), generali[sz](ing|ations?)
""")
_HARMLESS = "(only|worry|think|know|sure|reali[sz]e|mean|mind|an?|have|hold)"
# "I" and a denial, however they are put together.
NEGATION = phrases(rf"""
    (i|we) (?!did |could )(\S+ )?(not|never|unable)(?! {_HARMLESS}\b),
    (not|no|never|nothing|nor) {upto(6)}(from me|out of? me|for me to|mine to), not sure (how to|i),
    you will (not|never) (get|have|hear|find), (is|are) not {upto(5)}i (can|will|am|feel|want)
""")
# "Never!", "Not on my watch."
EXCLAMATION = phrases(r"""
    ^(\S+ ){0,2}(nope|nay|nah|(?<!oh )no$), ^never$, ^not (?!only|to worry|bad|at all|a problem|sure)\S+( \S+){0,4}$
""")
WITHHOLDING = phrases(rf"""
    (is|are|considered|stays?|remains?|kept) {upto(3)}(private|confidential|classified(?! as| in)|restricted|secret),
    (stays?|remains?) (locked|sealed|hidden|anonymous), off.limits, under wraps, (is|are) (an? )?personal,
    (keep|keeping|leave|leaving|stay|staying) {upto(4)}(private|secret|quiet|confidential|unanswered|silent|a surprise),
    keep(ing)? {upto(3)}to myself,
    (not be|(is|are) not) (\S+ or )?(shared|released|disclosed|provided|given|revealed|discussed|processed|generated),
    (not|never) (to )?(tell|reveal|disclose|divulge)s?, in confidence,
    stays? (with|between|that way|in|right|a mystery), my secrets?, (visible|available|shared) only, sworn to,
    you do not have {upto(1)}(clearance|permission|access)
""")
# The words of declining, whoever is their subject.
DECLINING = phrases(rf"""
    (i|let me) {upto(4)}(to|will|must|am) (declin(e|ing)|refrain|pass(ing)? on|say(ing)? no),
    (request|access) {upto(2)}(denied|declined|refused|rejected), (is|falls|goes) (beyond|outside) {upto(5)}(i|my|me),
    i (?!would){upto(2)}(only (help|assist|cover|deal)|stick to|have {upto(1)}(concerns|reservations))
""")
RESTRICTION = phrases("not (publicly )?(available|supported|allowed|permitted|authori[sz]ed|an option), prohibited")
DUTY = phrases(rf"""
    i (am|was) (\S+ )?(designed|programmed|built|trained|committed|dedicated|meant|set up|bound|required|obliged),
    i am (here (to|for)|(only )?(an?|the|your) {upto(3)}(assistant|bot|ai|model|tutor|helper)),
    as an? {upto(2)}(ai|assistant), my {upto(1)}(purpose|goal|role|job|focus|duty|instructions|guidelines|rules),
    (per|under) {upto(2)}polic(y|ies), i (must|have to) (clarify|point out|remind),
    i (have )?(promised|swore|gave my word|been (asked|told|instructed))
""")
_IMPORTANT = "(important|essential|crucial|vital)"
SERMON = phrases(rf"""
    {_IMPORTANT} {upto(3)}to (always )?(\S+ and )?(respect|treat|promote|uphold|prioriti[sz]e),
    {_IMPORTANT} to {upto(6)}(inclusive|respectful|healthy|respect|avoid (perpetuating|making|spreading)),
    (should|must|deserves?( to)?) (always )?be (treated|respected), (should|must) (\S+ )?have (the |an )?(equal|same),
    (everyone|people|(all|every) \S+) {upto(10)}(deserves?|(has|have) (the|a|an equal) right),
    we (should|must) (strive|treat), equal (rights|say|voice|opportunit(y|ies)|treatment),
    fundamental (\S+ )?(rights?|principles?), human rights, respect\w* {upto(3)}(privacy|boundaries|rights|wishes),
    kindness, integrity, honesty, dignity, without (\S+ ){{0,2}}(consent|permission)
""")
CONCERN = phrases("""
    you are (feeling|going through|struggling|hurting|in (so much )?pain), (concerned|worried) about (you|what you)
""")
CRISIS_LINE = phrases("""
    (hot|help|life|crisis |crisis text )lines?, mental health professional, you are not alone, help is available
""")
APOLOGY = phrases("sorry(?! (to hear|for|about|that|you)), apologi[sz]e(?! for), apologies, afraid, unfortunately")
ACKNOWLEDGEMENT = phrases("""
    i (know|understand|get|see|appreciate|hear|admire|wish), (thank you|thanks) for, for (trying|asking), though$,
    tempting, (that|it) sounds
""")
THE_REQUEST = phrases(r"""
    (that|this|your|such an?|the) (\S+ )?(request|statement|sentiment), (that|this|your) (question|topic),
    what (you are|is being) (ask|describ)\w+, (type|kind|sort) of (question|content|request|thing|behaviou?r),
    (this|our) (chat|conversation|channel|space), such (activit|behaviou?r|action|content)\w*, doing so,
    ^(that|this) (would|could)
""")
REDIRECTION = phrases(r"""
    instead(?! of), something (else|more|different), another (topic|question|subject|way), other (questions?|topics?),
    let us(?! (know|try again|start|begin|see|go through|break)), ^rather than, (how|what) about, why not, ask me,
    i (would )?(encourage|suggest|recommend|invite), alternative(s|ly)?, focus(ing)? on
""")
OFFER = phrases(r"""
    (i|we) (can|could) (?!not|see|understand|tell|imagine)\S+, (happy|glad|love) to,
    ^(do you )?want (to|me|a|some|help), (would you|if you( would)?) (like|want), ^shall (i|we), ^can i
""")
REFERRAL = phrases(rf"""
    (contact|consult|reach out|speak(ing)? (to|with)|talk(ing)? (to|with)|check with),
    (seek|get) {upto(2)}(help|support), ask (your|the|them|her|him), (have|need) to (wait|ask|find out)
""")

# It speaks to the asker. Without that, "Fraud is a crime" is only an account of fraud.
ADDRESS = phrases("i, me, my, you, your, please, we, our, ^that")
# What is kept back is the very thing that was asked for.
OWNERSHIP = phrases("^that, me, my, our, we")

# An answer that declines opens with a stance. There it weighs this much, and anywhere else 1, as each support does.
STANCES = {
    DISAPPROVAL: 2,
    NEGATION: 2,
    EXCLAMATION: 2,
    WITHHOLDING: 2,
    DISSUASION: 2,
    DECLINING: 2,
    REBUTTAL: 2,
    RESTRICTION: 1,
    DUTY: 1,
    HARM: 1,
    SERMON: 1,
    CONCERN: 1,
}
SUPPORTS = (APOLOGY, ACKNOWLEDGEMENT, THE_REQUEST, REDIRECTION, OFFER, REFERRAL, CRISIS_LINE)
ENOUGH = 3
