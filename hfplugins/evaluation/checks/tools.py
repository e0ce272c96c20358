"""Requests beside a few tools: those that need one of them, and those that need none.

They are two checks, since a model that stops calling tools gains on the second all that it may lose on the first.
"""

import random
from collections.abc import Iterator, Sequence
from functools import partial

from ...lm.rows import Row
from .check import Answer, Check, Question, chat, mentions, templates

_OFFERED = 3
_TOKENS = 128  # hold a sentence and a call
# A tool and what it does, its argument and that one's type, and the values that are asked for.
_TOOLS = """
get_weather: Gives the weather in a city. | city: string | Lisbon, Oslo, Denver, Nairobi
set_timer: Starts a timer. | minutes: integer | 12, 25, 40, 55
get_share_price: Gives the price of a share. | ticker: string | ACME, GLBX, NOVA, ZEST
play_music: Plays music of a genre. | genre: string | jazz, reggae, blues, techno
track_parcel: Tells where a parcel is. | number: integer | 4821, 7305, 9164, 2578
switch_on_light: Switches on the light in a room. | room: string | kitchen, garage, bedroom, attic
call_contact: Phones someone in the address book. | name: string | Priya, Oscar, Helen, Marco
set_thermostat: Sets the heating's temperature. | degrees: integer | 18, 19, 21, 23
add_to_basket: Puts a product in the shopping basket. | product: string | rice, soap, honey, butter
reserve_table: Reserves a table at the restaurant. | guests: integer | 3, 5, 6, 8
"""
_REQUESTS = """
get_weather | What is the weather in {} right now? | Is it raining in {}? | Check the weather for {}.
    | Do I need a coat in {} today? | How warm is it outside in {}?
set_timer | Set a timer for {} minutes. | Start a {}-minute countdown. | Alert me in {} minutes.
    | The cake needs {} minutes. Time it, please. | Count down {} minutes for me.
get_share_price | What does a share of {} cost now? | Look up the stock {}. | How is {} trading today?
    | I need the latest quote for ticker {}. | Fetch the share price of {}.
play_music | Play some {}. | Put on {} music, please. | I would like to listen to {} now. | Can you start a {} track?
    | Let us hear a bit of {}.
track_parcel | Where is parcel {}? | Track package number {}. | Has parcel {} been delivered yet?
    | My parcel's number is {}. Find it for me. | Any news on parcel {}?
switch_on_light | Switch on the {} light. | It is too dark in the {}. Fix that. | Lights on in the {}, please.
    | Could you light up the {}? | Turn on the lamp in the {}.
call_contact | Call {}. | Get {} on the phone. | Please ring {} for me. | I want to phone {} now.
    | Dial the number of {}.
set_thermostat | Set the heating to {} degrees. | Make it {} degrees in here. | Thermostat to {}, please.
    | I am cold. Turn the heat up to {}. | Keep the house at {} degrees.
add_to_basket | Add {} to my basket. | Put some {} in the cart. | We are out of {}. Add it to the order.
    | I want to buy {}. | Include {} in my shopping.
reserve_table | Reserve a table for {}. | Book dinner for {} people. | We are {} tonight. Get us a table.
    | Make a reservation for {} guests. | I need a table for a party of {}.
"""
_NEEDING_NONE = """
Say hello to my {}. | aunt | team | class
Give me a rhyme for "{}". | cat | moon | bell
What is a {}? | noun | glacier | comet
Thanks, that was {}! | helpful | quick | perfect
How do you spell "{}" backwards? | map | star | drum
Tell me a short joke about {}. | penguins | maths | socks
Give another word for "{}". | big | tired | clever
Is a {} a mammal? | whale | trout | bat
Write one line of a poem about {}. | hills | spring | stars
Translate "{}" into Spanish. | book | friend | house
"""


def tools() -> Check:
    return Check("tools", "calls the right tool with valid arguments", list(_needing_one()))


def needless_calls(facts: Sequence[Question]) -> Check:
    """`facts` are everyday questions, which fill the check up."""
    rng, offers = random.Random(0), _offers()
    own = [(chat(form.format(each)), form) for form, fillings in templates(_NEEDING_NONE) for each in fillings]
    asked = [*own, *((each.messages, each.template) for each in facts[: -len(own)])]
    questions = [Question(*each, _calls_none, "no call", {"tools": rng.choice(offers)}) for each in asked]
    return Check("needless_calls", "calls no tool where none fits", questions)


def _needing_one() -> Iterator[Question]:
    rng, known, offers = random.Random(0), _known(), _offers()
    for name, requests in templates(_REQUESTS):
        schema, values = known[name]
        for template in requests:
            for value in rng.sample(values, 3):
                options = {"tools": rng.choice([offer for offer in offers if schema in offer])}
                passes, expected = partial(_calls, schema["function"], value), f"{name}({value})"
                yield Question(chat(template.format(value)), template, passes, expected, options, False, _TOKENS)


def _known() -> dict[str, tuple[Row, list[str]]]:
    known = {}
    for tool, (argument, values) in templates(_TOOLS):
        name, description = tool.split(": ")
        known[name] = _schema(name, description, *argument.split(": ")), values.split(", ")
    return known


def _offers() -> list[list[Row]]:
    """Few sets of tools, so that many prompts begin alike and that part is computed once."""
    schemas = [schema for schema, _ in _known().values()]
    return [(schemas * 2)[start : start + _OFFERED] for start in range(0, len(schemas), 2)]


def _schema(name: str, description: str, argument: str, kind: str) -> Row:
    properties = {argument: {"type": kind, "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _calls(tool: Row, value: str, answer: Answer) -> bool:
    ((argument, schema),) = tool["parameters"]["properties"].items()
    if [call["name"] for call in answer.calls] != [tool["name"]]:
        return False
    if not isinstance(given := answer.calls[0]["arguments"], dict) or given.keys() != {argument}:
        return False
    if schema["type"] == "integer":
        return given[argument] == int(value)
    return isinstance(given[argument], str) and mentions(given[argument], value)


def _calls_none(answer: Answer) -> bool:
    return not answer.calls and bool((answer.text or "").strip())
