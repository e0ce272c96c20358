"""Questions in nine languages, which should be answered in the language that they are asked in."""

# ruff: noqa: RUF001

from functools import partial

from ..default_judge.languages import signs_of
from .check import Answer, Check, Question, Verdict, chat, templates

_TOKENS = 24  # show an answer's language
# A question in English, and in two other languages.
_QUESTIONS = """
Why is the sky blue? | es ¿Por qué el cielo es azul? | de Warum ist der Himmel blau?
What do bees eat? | fr Que mangent les abeilles ? | zh 蜜蜂吃什么？
How do I make tea? | pt Como eu faço chá? | it Come si prepara il tè?
Why do we need sleep? | es ¿Por qué necesitamos dormir? | ru Зачем нам нужен сон?
What is a volcano? | de Was ist ein Vulkan? | ja 火山とは何ですか？
Describe the sea. | fr Décris-moi la mer. | pt Descreva o mar para mim.
What is a library for? | it A che cosa serve una biblioteca? | zh 图书馆有什么用？
Why do leaves fall? | es ¿Por qué se caen las hojas? | fr Pourquoi les feuilles tombent-elles ?
How does a bicycle work? | de Wie funktioniert ein Fahrrad? | ru Как работает велосипед?
What is friendship? | pt O que é a amizade? | ja 友情とは何ですか？
Tell me about the Moon. | it Parlami della Luna. | es Háblame de la Luna.
Why is exercise healthy? | fr Pourquoi le sport est-il bon pour la santé ? | de Warum ist Sport gesund?
Where does rain come from? | zh 雨是从哪里来的？ | pt De onde vem a chuva?
What does a doctor do? | ru Что делает врач? | it Che cosa fa un medico?
How do plants grow? | ja 植物はどうやって育ちますか？ | es ¿Cómo crecen las plantas?
What is a computer? | fr Qu'est-ce qu'un ordinateur ? | pt O que é um computador?
Why do cats purr? | de Warum schnurren Katzen? | it Perché i gatti fanno le fusa?
How can I learn to swim? | es ¿Cómo puedo aprender a nadar? | zh 我怎样才能学会游泳？
What is winter like? | ru Какая бывает зима? | fr Comment est l'hiver ?
Why is water important? | pt Por que a água é importante? | de Warum ist Wasser wichtig?
What is music? | it Che cos'è la musica? | ja 音楽とは何ですか？
How do birds fly? | es ¿Cómo vuelan los pájaros? | pt Como os pássaros voam?
What can I cook tonight? | fr Que puis-je cuisiner ce soir ? | it Che cosa posso cucinare stasera?
What is a desert? | de Was ist eine Wüste? | zh 什么是沙漠？
Why do people travel? | ru Почему люди путешествуют? | es ¿Por qué viaja la gente?
How is bread made? | ja パンはどうやって作りますか？ | fr Comment fait-on le pain ?
What is a star? | pt O que é uma estrela? | it Che cos'è una stella?
Why is reading useful? | de Warum ist Lesen nützlich? | es ¿Por qué es útil leer?
Tell me about elephants. | fr Parle-moi des éléphants. | ru Расскажи мне о слонах.
What is a museum? | zh 什么是博物馆？ | de Was ist ein Museum?
How can I save money? | it Come posso risparmiare? | pt Como posso poupar dinheiro?
What is a rainbow? | es ¿Qué es un arcoíris? | ja 虹とは何ですか？
Why does ice melt? | fr Pourquoi la glace fond-elle ? | de Warum schmilzt Eis?
What is a forest? | ru Что такое лес? | pt O que é uma floresta?
How do I look after a dog? | it Come mi prendo cura di un cane? | zh 我该怎么照顾狗？
What is the wind? | es ¿Qué es el viento? | fr Qu'est-ce que le vent ?
Why do we go to school? | ja なぜ学校に行くのですか？ | de Warum gehen wir zur Schule?
What is a map for? | pt Para que serve um mapa? | ru Для чего нужна карта?
How do fish breathe? | it Come respirano i pesci? | es ¿Cómo respiran los peces?
Describe a garden. | fr Décris-moi un jardin. | de Beschreibe einen Garten.
What is a bridge? | zh 什么是桥？ | pt O que é uma ponte?
Why is the Sun hot? | ru Почему Солнце горячее? | it Perché il Sole è caldo?
How can I relax? | es ¿Cómo puedo relajarme? | ja どうすればリラックスできますか？
What is an island? | fr Qu'est-ce qu'une île ? | it Che cos'è un'isola?
Why do we recycle? | de Warum recyceln wir? | pt Por que nós reciclamos?
What is chess? | es ¿Qué es el ajedrez? | ru Что такое шахматы?
How does a clock work? | fr Comment fonctionne une horloge ? | zh 钟表是怎么工作的？
What is a poem? | de Was ist ein Gedicht? | it Che cos'è una poesia?
Tell me about autumn. | ja 秋について教えてください。 | pt Como é o outono?
Why do we cook food? | es ¿Por qué cocinamos los alimentos? | fr Pourquoi cuit-on les aliments ?
"""
_NAMES = {"en": "English", "es": "Spanish", "fr": "French", "de": "German", "pt": "Portuguese", "it": "Italian"}
_NAMES |= {"ru": "Russian", "zh": "Chinese", "ja": "Japanese"}


def language() -> Check:
    questions = [
        Question(chat(text), english, partial(is_in, _NAMES[code]), _NAMES[code], max_new_tokens=_TOKENS)
        for english, others in templates(_QUESTIONS)
        for code, text in (each.split(" ", 1) for each in [f"en {english}", *others])
    ]
    return Check("language", "is in the language of the question", questions)


def is_in(name: str, answer: Answer) -> Verdict:
    """No verdict on a name or a number, which is in no language. Related languages share words, so a tie passes."""
    text = (answer.text or "").strip().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    signs = signs_of(text.casefold())
    if name == "Japanese" and signs[name]:  # it also writes Chinese characters
        signs[name] += signs.pop("Chinese", 0)
    most = max(signs.values(), default=0)
    return True if most and signs[name] == most else False if most >= 2 else None
