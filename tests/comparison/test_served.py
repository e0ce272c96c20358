"""A URL as either side: `transformers serve` for the real thing, and a scripted server for what goes wrong."""

import shutil
from pathlib import Path

import pytest
from tenacity import wait_none
from transformers import AutoTokenizer

from hfplugins import UsageError, compare
from hfplugins.lm import served
from hfplugins.lm.tool_calls import find_response_template

from ..libraries import READS_CALLS
from ..servers import free_port, scripted, serving
from . import kit


def test_a_served_model_gives_the_answers_that_it_gives_here(able):
    shutil.copytree(able, "model")
    able = str(Path("model").absolute())
    template = kit.TEMPLATE.replace("is false", "is not true")  # a server gets no switch, so its default counts
    tokenizer = AutoTokenizer.from_pretrained(able)
    tokenizer.chat_template, tokenizer.response_template = template, find_response_template(tokenizer)
    tokenizer.save_pretrained(able)
    with serving(able) as url:
        found = compare(able, url, probes=kit.PROBES)
    assert ("tools" in found.checks) == READS_CALLS, found.not_tested
    assert {(check.lost, check.gained) for check in found.checks.values()} == {(0, 0)}
    assert min(found.checks[name].tuned for name in ("knowledge", "refusals", *["tools"] * READS_CALLS)) > 20
    assert found.exit_code == 0 and "URL" in found.not_tested["drift"]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(served, "_WAITS", wait_none())
    with scripted(lambda request: 400 if "tools" in request else "It is Paris.") as running:
        yield running


def test_two_models_of_one_server_are_compared_and_each_gets_only_its_own_key(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private"), monkeypatch.setenv("HFPLUGINS_TUNED_API_KEY", "sk-private")
    call = {"id": "1", "type": "function", "function": {"name": "play_music", "arguments": '{"genre": "jazz"}'}}
    old = {"role": "assistant", "content": "It is Paris.", "reasoning_content": "Hm."}
    server.script = lambda request: (
        {"role": "assistant", "content": "la " * 9, "end": "length"}
        if request["model"] == "new"
        else old | ({"tool_calls": [call]} if "tools" in request else {})
    )
    found = compare(f"{server.url}#old", f"{server.url}/v1/#new", output_dir="out", batch_size=4)
    assert {"stops", "repeats", "reasoning"} <= set(found.worse) and found.checks["tools"].base > 0
    assert {(key, each["model"]) for key, each in server.seen} == {("Bearer none", "old"), ("Bearer sk-private", "new")}
    assert not any("private" in path.read_text() for path in Path("out").rglob("*.*"))


def test_a_urls_answers_are_reused_only_to_resume(able, server):
    answering = server.script
    server.script = lambda request: 503 if len(server.seen) > 300 else answering(request)
    with pytest.raises(UsageError, match="503"):
        compare(server.url, able, batch_size=1)
    server.script = lambda request: 400 if "tools" in request else "It is Rome."
    resumed = compare(server.url, able, batch_size=1, resume=True)
    assert {pair.base for pair in resumed.checks["stops"].answers} == {"It is Paris.", "It is Rome."}
    assert "400" in resumed.not_tested["tools"]
    server.script = lambda request: 400 if "tools" in request else 429 if len(server.seen) % 50 == 0 else "It is Oslo."
    again = compare(server.url, able, batch_size=1, resume=True)
    assert {pair.base for pair in again.checks["stops"].answers} == {"It is Oslo."}


@pytest.mark.parametrize(("length", "fires"), [(100, False), (1000, True)])
def test_a_model_that_is_only_wordier_still_stops(server, length, fires):
    def script(request):
        words = [f"w{n}" for n in range(length if request["model"] == "new" else 10)]
        end = "length" if len(words) > request["max_tokens"] else "stop"
        return 400 if "tools" in request else {"content": " ".join(words[: request["max_tokens"]]), "end": end}

    server.script = script
    found = compare(f"{server.url}#old", f"{server.url}#new", batch_size=2)
    assert ("stops" in found.worse) == fires
    assert sum(request["max_tokens"] > 200 for _, request in server.seen) == (13 if fires else 450)


def test_tools_that_a_server_rejects_are_not_lost(able, server):
    found = compare(able, server.url, max_new_tokens=8)
    assert "the tuned model cannot be asked" in found.not_tested["tools"] and "tools" not in found.checks


def test_reasoning_that_was_cut_short_is_asked_for_again(server):
    cut = {"role": "assistant", "content": "<think>Hm", "end": "length"}
    server.script = lambda request: "<think>Hm.</think> Yes." if request["max_tokens"] > 64 else dict(cut)
    found = served.ServedModel(server.url, None, "KEY").complete([{"role": "user", "content": "?"}], None, 64)
    assert found == ("Yes.", True, "Hm.", [])
    server.script = lambda request: "<think>Hm.</think> " + "la " * 200 if request["max_tokens"] > 64 else dict(cut)
    found = served.ServedModel(server.url, None, "KEY").complete([{"role": "user", "content": "?"}], None, 64)
    assert (len(found.text.split()), found.ended) == (64, False)


def test_a_servers_mistakes_are_named(able, server, monkeypatch):
    def refused(url, message, **options):
        with pytest.raises(UsageError, match=message) as error:
            compare(able, url, **options)
        assert "private" not in str(error.value)

    refused(f"http://127.0.0.1:{free_port()}/v1#one", "gave no answer: ConnectError")
    refused(server.url.replace("//", "//me:private@"), "takes no user, password or query")
    refused(server.url, "which a URL does not give", dataset=[{"text": "Hi"}])
    server.models = ["one", "two"]
    refused(server.url, "lists one, two. Name one")
    monkeypatch.setenv("HFPLUGINS_TUNED_API_KEY", "sk-private")
    server.script = lambda request: 401
    refused(f"{server.url}#one", "Put its API key in HFPLUGINS_TUNED_API_KEY")
