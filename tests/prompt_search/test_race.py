"""Racing, on outcomes that are written out."""

import json
import math
import random

import pytest

from hfplugins import StablePromptConfig
from hfplugins.prompt_search.race import Race
from hfplugins.prompt_search.target import Outcome
from hfplugins.prompt_search.task import Task

from . import kit


class Table:
    """A prompt is a number, which is its score above a row's own. `None` gets no answer to every second row."""

    def __init__(self, **settings):
        self.task = Task(StablePromptConfig(task="generation", **settings), kit.rows(0, 30), kit.rows(30, 32))
        self.race, self.pairs = Race(self.task), []

    def __call__(self, pairs):
        self.pairs += pairs
        return [self.outcome(prompt, int(row.input)) for prompt, row in pairs]

    def outcome(self, prompt, number):
        if prompt == "None":
            return Outcome(99) if number % 2 else None
        return Outcome(float(prompt) + number)

    def run(self, *prompts, calls=math.inf):
        """The number of rows that each has met."""
        self.race.run(prompts, self, random.Random(0), calls)
        return [len(self.race.outcomes[prompt]) for prompt in prompts]


def test_a_prompt_behind_the_leader_meets_two_rows_and_a_better_one_all():
    table = Table()
    assert table.run("0.5", "0.1", "0.9", "0.4") == [16, 2, 16, 2]
    assert table.run("0.8", "0.5") == [2, 16]
    assert len(set(table.pairs)) == len(table.pairs)


def test_a_reward_does_not_depend_on_how_hard_the_rows_were_that_a_prompt_met():
    table = Table()
    table.run(*(prompts := ("0.5", "0.1", "0.9")))
    mean = sum(int(row.input) for row in table.task.scored) / 16
    assert table.race.rewards(prompts) == pytest.approx([mean + 0.5, mean + 0.1, mean + 0.9])
    assert table.race.standing("0.1") < mean < table.race.standing("0.5") < table.race.standing("0.9")


def test_of_prompts_that_tie_half_go_on_in_each_round():
    table = Table()
    table.run("0")
    assert table.run(*("0." + "0" * digits for digits in range(8))) == [16, 8, 4, 4, 2, 2, 2, 2]


def test_first_rows_can_turn_racing_off():
    assert Table(first_rows=16).run("0.5", "0.1") == [16, 16]


@pytest.mark.parametrize("calls", range(4, 24, 3))
def test_a_race_keeps_to_its_calls(calls):
    table = Table()
    table.run("0")
    assert sum(table.run("1", "2", calls=calls)) <= calls


def test_a_prompt_that_gets_answers_to_half_of_the_rows_neither_leads_nor_earns_a_reward():
    table = Table()
    table.run("0.5", "None")
    table.race.finish(["None"], table, math.inf)
    assert table.race.rewards(["None"]) == [None]
    assert table.run("0.6") == [16]


def test_the_outcomes_survive_json():
    table, other = Table(), Table()
    table.run("None", "0.5", "0.1")
    other.race.load_state_dict(json.loads(json.dumps(table.race.state_dict())))
    assert other.race.outcomes == table.race.outcomes
