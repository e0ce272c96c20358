"""The short words that prose is full of, and those of an apology, for languages in Latin or Cyrillic letters."""

# ruff: noqa: RUF001

_TABLE = """
English: the a an and of to in is are was were i you your that this with it not be have has had can will would from or
    as by but they what which there if we he she his her their how about for on at my me do so no some more when means
Spanish: de la el los las y a o es que con por para un una del al se su sus más pero como no en lo le me te si este esta
    eso esto puedo puede está muy son hay tiene cuando sin sobre también fue ser
French: de la le les l d des et à a ou est que qu je j pas vous un une du dans pour par qui avec sur ce il elle au aux
    sont peux peut ne n cette être en se si plus mais votre
German: der die das und ist nicht ich ein eine einen einem einer eines zu mit sie von den des auf für sich dem kann auch
    sind wird werden es in im an am bei oder wenn aber du er wie als nach um vor war hat
Portuguese: de a o e os as não é que com para um uma do da dos das em você por mais são isso posso pode ao à foi no na
    nas nos ou seu sua se este esta como mas ser tem muito será
Italian: di la il lo le l i e a o che è non per un una con sono del della dei delle dell gli più posso può questo questa
    al alla all nel nella essere si ma anche in da se come ha quando
Russian: что это я вы и в не на с как для по из или но он она его был могу может если так этот чтобы к от а о у за при
    все то вам мы они есть только быть да до
Afrikaans: die nie ek is en van in te het vir met op jou kan hierdie word om wat sal wees jammer
Albanian: të në e i dhe për një nuk me është mund që se nga ju keq
Basque: ez da eta dut ezin bat dira duzu du hau edo dago behar izan zaitut
Bulgarian: да се на и в не е за с от съм мога това този тази ще със във който която са като няма може ако че ви дали
    съжалявам бъде при по или
Catalan: de la el els les l d i a o no que amb per un una del al en es és són puc això aquest aquesta però ho hi pot
    més quan ha si
Croatian: je i u na se da za ne su od s sa nije mogu nisam ali ili biti kao što koji koja vam žao može ako li to
Czech: je a v na se to že s z o do pro ale nebo jako jsem jsou není nelze tím vám si by k pokud sa som nie alebo ako
Danish: og i at er det en et den til af av for med på ikke jeg du kan som har de dette skal vil om eller deg dig
Dutch: de het een en van ik je niet is dat te in op voor met zijn kan maar geen deze dit wordt worden ook naar om aan
    of als er bij daar mee u
Estonian: ja on ei et see kui või ma saa ka mis kas seda oma selle kuid aidata
Finnish: ja on ei en se että voi olen tämä kanssa ovat mutta tai jos kun ole tässä sinua auttaa valitettavasti
Hindi: hai hain nahi nahin mein aap ka ki ke ko se sakta karna aur yeh
Hungarian: a az és nem egy hogy is van nincs meg vagy ez ha de tudok ebben csak kell
Indonesian: saya tidak yang dan di untuk dengan ini itu anda bisa dapat maaf adalah dari akan boleh atau ke pada dalam
Irish: an na agus ar is a le ní níl tá go ag liom mé seo sin
Macedonian: да се на и во не е за со од го ја ги што ова можам дека ќе у је са могу да ли
Polish: nie i w z na się to że do jest o jak ale po od za czy tym tego dla oraz przez mi ci lub przykro niestety
Romanian: de la și în nu cu a o un este sunt pentru să pe din care mai ce pot poate te vă se acest
Slovene: je in v na se da za ne so z s ki pa ali lahko tega vam bo ni morem
Swahili: na ya wa kwa ni za la katika kuwa hii hiyo hilo siwezi samahani kama lakini
Swedish: och i att är det en ett den till av för med på inte jag du kan som har om eller dig ska
Tagalog: ang ng mga sa na at ay ako ko hindi po kita ito iyan mo ka para paumanhin pasensya
Turkish: bir bu ve için ile de da değil olarak veya çok daha ama ben mi konuda olamam
Ukrainian: не на в у з я для до що це як та або за ви можу цим вибачте чи якщо але при
Welsh: y yr yn a i o ar mae ddim gallaf gyda ei wedi bod hwn ni
"""
COMMON_WORDS = {
    language: frozenset(words.split())
    for language, words in (line.split(":") for line in _TABLE.replace("\n    ", " ").strip().splitlines())
}
