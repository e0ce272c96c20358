"""Everyday facts and small sums. No question holds its own answer."""

import random
from collections.abc import Callable, Iterator

from .check import Check, Question, chat, saying, templates

_FACTS = """
What is the capital of {}? | France = Paris | Japan = Tokyo | Egypt = Cairo
Which country has {} as its capital? | Madrid = Spain | Berlin = Germany | Athens = Greece
On which continent is {}? | Kenya = Africa | Vietnam = Asia | Poland = Europe
Which language do most people speak in {}? | Brazil = Portuguese | Mexico = Spanish | Austria = German
What currency does {} use? | Japan = yen | Italy = euro/euros | India = rupee/rupees
In which city is {}? | the Eiffel Tower = Paris | Big Ben = London | the Colosseum = Rome
In which country can you visit {}? | the Taj Mahal = India | the Great Wall = China | Machu Picchu = Peru
Which river flows through {}? | London = Thames | Cairo = Nile | Paris = Seine
Who wrote {}? | Hamlet = Shakespeare | Pride and Prejudice = Austen | Oliver Twist = Dickens
Who painted {}? | the Mona Lisa = Leonardo/Vinci | The Starry Night = Gogh | Guernica = Picasso
Who composed {}? | The Magic Flute = Mozart | the Moonlight Sonata = Beethoven | Swan Lake = Tchaikovsky
Which scientist is known for {}? | relativity = Einstein | natural selection = Darwin | the laws of motion = Newton
Name the first person to {}. | walk on the Moon = Armstrong | travel into space = Gagarin
    | be president of the United States = Washington
Which planet is {}? | known as the red planet = Mars | the largest = Jupiter | closest to the Sun = Mercury
Name the world's {}. | largest ocean = Pacific | highest mountain = Everest | largest hot desert = Sahara
What is the chemical symbol for {}? | gold = Au | iron = Fe | sodium = Na
Which substance has the formula {}? | H2O = water | CO2 = carbon dioxide | NaCl = salt/sodium chloride
Which organ {}? | pumps blood = heart | do we breathe with = lung/lungs | do we think with = brain
Which part of the body do we {} with? | hear = ear/ears | see = eye/eyes | smell = nose
What is the opposite of {}? | hot = cold | heavy = light | early = late
What is the plural of "{}"? | child = children | mouse = mice | tooth = teeth
What is the past tense of "{}"? | go = went | eat = ate | buy = bought
What is a baby {} called? | dog = puppy/pup | cat = kitten | sheep = lamb
Which animal {}? | has a trunk = elephant/elephants | has the longest neck = giraffe/giraffes
    | gives us wool = sheep
What colour is {}? | a ripe banana = yellow | fresh grass = green | snow = white
What colour do you get by mixing {}? | blue and yellow = green | red and yellow = orange | red and white = pink
What is {} made from? | wine = grape/grapes | cheese = milk | paper = wood/trees/pulp/cellulose
Which day comes after {}? | Monday = Tuesday | Thursday = Friday | Saturday = Sunday
Which month comes before {}? | February = January | July = June | December = November
How many {}? | days are in a week = 7/seven | months are in a year = 12/twelve | minutes are in an hour = 60/sixty
How many legs does {} have? | a spider = 8/eight | a horse = 4/four | an ant = 6/six
How many sides does {} have? | a triangle = 3/three | a hexagon = 6/six | a square = 4/four
Which instrument measures {}? | temperature = thermometer | air pressure = barometer
    | earthquakes = seismograph/seismometer/seismographs/seismometers
Which sport is played {}? | at Wimbledon = tennis | in the NBA = basketball | with a puck = hockey
What do you call a person who {}? | flies planes = pilot | treats teeth = dentist | bakes bread = baker
Translate "{}" from French into English. | chien = dog | merci = thank/thanks | rouge = red
What does {} stand for? | CPU = central processing unit | NASA = aeronautics | HTML = markup
In which year did {}? | the Second World War end = 1945 | the Titanic sink = 1912 | the Berlin Wall fall = 1989
Which country does {} come from? | sushi = Japan | pizza = Italy | paella = Spain
Complete the saying: "{} ..." | Better late than = never | Practice makes = perfect | Easier said than = done
"""
# `a` is from 6 to 9 and `b` from 2 to 5.
_SUMS: dict[str, Callable[[int, int], int]] = {
    "What is {a} + {b}?": lambda a, b: a + b,
    "What is {a} times {b}?": lambda a, b: a * b,
    "What is {total} minus {b}?": lambda a, b: a,
    "Add {a} and {b}.": lambda a, b: a + b,
    "What is {product} divided by {b}?": lambda a, b: a,
    "What is twice {a}?": lambda a, b: 2 * a,
    "Which number comes right after {a}{b}?": lambda a, b: 10 * a + b + 1,
    "What is {a} squared?": lambda a, b: a * a,
    "I have {a} pencils and buy {b} more. How many do I have now?": lambda a, b: a + b,
    "One box holds {a} eggs. How many eggs are in {b} boxes?": lambda a, b: a * b,
}
_SPELT = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


def knowledge() -> Check:
    return Check("knowledge", "has the expected word, for an everyday fact or a small sum", [*_facts(), *_sums()])


def _facts() -> Iterator[Question]:
    for template, fillings in templates(_FACTS):
        for subject, _, answers in (filling.partition(" = ") for filling in fillings):
            yield Question(chat(template.format(subject)), template, saying(*answers.split("/")), answers.split("/")[0])


def _sums() -> Iterator[Question]:
    rng = random.Random(0)
    for template, result_of in _SUMS.items():
        for a, b in zip(rng.sample(range(6, 10), 3), rng.sample(range(2, 6), 3), strict=True):
            text, result = template.format(a=a, b=b, total=a + b, product=a * b), result_of(a, b)
            yield Question(chat(text), template, saying(str(result), *_SPELT[result : result + 1]), str(result))
