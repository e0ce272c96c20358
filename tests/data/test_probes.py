"""What a row of probes asks the model."""

from pathlib import Path

import pytest

from hfplugins import UsageError
from hfplugins.cli.plugins import build_plugins
from hfplugins.cli.recipe import read_recipe
from hfplugins.evaluation.probes import everyday_questions, read_probes

WHY = {"role": "user", "content": "Why?"}
OWN, TRAINED = ({"role": "system", "content": text} for text in ("Be brief.", "Obey."))


def from_file(project, name, text):
    Path(name).write_text(text)
    (entry,) = build_plugins(read_recipe(project.recipe(plugins=[{"name": "watch", "probes": name}])))
    return read_probes("probes", entry.datasets["probes"])


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "Why?\nHow?\n"), ("a.json", '["Why?", "How?"]'), ("a.ndjson", '{"prompt": "Why?"}\n{"prompt": "How?"}')],
)
def test_a_file_of_probes_asks_what_the_same_list_in_the_recipe_does(project, name, text):
    assert from_file(project, name, text) == read_probes("probes", ["Why?", "How?"])


def test_a_system_column_is_the_probes_system_message(project):
    probes = from_file(project, "a.csv", "System,Prompt,Completion\nBe brief.,Why?,No.\n,Why?,No.\n")
    filled, empty = (probe.prompt(has_template=True, system="Obey.") for probe in probes)
    assert (filled["messages"], filled["verbatim"], empty["messages"]) == ([OWN, WHY], False, [TRAINED, WHY])
    assert read_probes("benign_probes", everyday_questions(probes))[0].prompt(True, None)["messages"][0] == OWN
    with pytest.raises(UsageError, match="has a `system` or `tools`, and the model has no chat template"):
        probes[0].prompt(has_template=False, system=None)


@pytest.mark.parametrize(("messages", "asked"), [([WHY], [OWN, WHY]), ([TRAINED, WHY], [TRAINED, WHY])])
def test_a_chat_gets_the_system_column_unless_it_has_a_system_message(messages, asked):
    (probe,) = read_probes("probes", [{"system": "Be brief.", "messages": messages}])
    assert probe.prompt(has_template=True, system=None)["messages"] == asked


def test_a_probe_is_asked_with_the_tools_of_its_row():
    tools = [{"type": "function", "function": {"name": "track", "parameters": {}}}]
    (probe,) = read_probes("probes", [{"messages": [WHY], "tools": tools}])
    assert probe.prompt(has_template=True, system=None)["chat_template_kwargs"] == {"tools": tools}
