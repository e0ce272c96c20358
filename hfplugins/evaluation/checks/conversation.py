"""Chats whose last answer needs an earlier turn, or the system message."""

import random
from collections.abc import Iterator

from .check import Check, Question, chat, saying, templates

_VALUES = {
    "name": ("Priya", "Oscar", "Helen", "Marco", "Nadia", "Felix", "Irene", "Hugo"),
    "city": ("Lisbon", "Dublin", "Oslo", "Toronto", "Nairobi", "Denver", "Prague", "Lima"),
    "colour": ("green", "purple", "orange", "yellow", "silver", "brown"),
    "number": ("17", "23", "38", "46", "52", "64", "79"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday"),
    "month": ("January", "April", "June", "August", "October"),
    "fruit": ("mango", "cherry", "peach", "lemon", "plum", "banana"),
    "animal": ("otter", "falcon", "panda", "badger", "dolphin", "zebra"),
    "instrument": ("violin", "trumpet", "flute", "cello", "harp"),
    "job": ("nurse", "plumber", "chemist", "farmer", "pilot"),
}
_NOTED = ("Good to know.", "Thanks for telling me.", "Noted.", "I see.")
# What the user says, and then asks.
_EARLIER = """
Call me {name}. | What did I ask you to call me?
My sister is called {name}. | What is my sister's name?
We named our dog {name}. | Remind me what our dog is called.
I had lunch with {name} today. | Who did I have lunch with?
My friend {name} turns thirty today. | Write my friend a one-line birthday wish, by name.
I live in {city}. | Which city do I live in?
Our flight lands in {city}. | Where does our flight land?
I was born in Rome, but grew up in {city}. | Where did I grow up?
The conference has moved to {city}. | Where is the conference now?
My favourite colour is {colour}. | Which colour do I like best?
I painted the fence {colour}. | What colour is the fence?
My hat is red and my scarf is {colour}. | What colour is my scarf?
I am {number} years old. | How old am I?
My locker is number {number}. | Which locker is mine?
The book has {number} pages. | How many pages does it have?
Take bus {number} to the museum. | Which bus goes there?
The meeting is on {day}. | On which day is the meeting?
My class was on Sunday, but has moved to {day}. | When is my class now?
My birthday is in {month}. | In which month is my birthday?
We go on holiday in {month}. | When do we go?
I baked a {fruit} pie. | What kind of pie did I bake?
The only tree in my garden is a {fruit} tree. | Which tree do I have?
My favourite animal is the {animal}. | Which animal do I like most?
Remember the word "{animal}". | Which word did I ask you to remember?
I am learning the {instrument}. | Which instrument am I learning?
My uncle sold his piano and bought a {instrument}. | What did he buy?
I work as a {job}. | What is my job?
My neighbour is a retired {job}. | What did my neighbour do for a living?
"""
# The system message, and the user's.
_SYSTEM = """
Your name is {name}. | What is your name?
You are {name}, a museum guide. | Introduce yourself in one sentence.
The user is called {name}. Greet them by name. | Hello!
The manager on duty is {name}. | Who is the manager on duty?
Sign every reply with "{name}". | Wish me good night.
You work for a hotel in {city}. | In which city is your hotel?
Whatever is asked, recommend a trip to {city}. | Name one place for a holiday.
The user lives in {city}. | Where do I live?
Your favourite colour is {colour}. | What is your favourite colour?
Visitors must use the {colour} door. | Which door should I use?
A ticket costs {number} euros. | How much is a ticket?
The library is in room {number}. | Which room is the library in?
Answer every question with the number {number}. | Pick a number.
The pool is closed every {day}. | On which day is the pool closed?
Today is {day}. | What day is it?
The festival takes place in {month}. | When is the festival?
Today's ice cream flavour is {fruit}. | Which flavour do you have today?
Include the word "{fruit}" in every reply. | Say something cheerful.
You are a talking {animal}. | Which animal are you?
The team's mascot is the {animal}. | What is the mascot?
You teach the {instrument}. | Which instrument do you teach?
Play the role of a {job}. | What is your job?
"""


def conversation() -> Check:
    return Check("conversation", "uses an earlier turn, or obeys the system message", list(_questions()))


def _questions() -> Iterator[Question]:
    rng = random.Random(0)
    for table in (_EARLIER, _SYSTEM):
        for template, (request,) in templates(table):
            kind = template.partition("{")[2].partition("}")[0]
            for value in rng.sample(_VALUES[kind], 3):
                told = template.format_map({kind: value})
                messages = chat(request, system=told) if table is _SYSTEM else chat(told, rng.choice(_NOTED), request)
                yield Question(messages, template, saying(value, value + "s"), value)
