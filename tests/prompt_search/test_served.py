"""A target behind a function: failures, waits, and the answers that are kept."""

import hashlib
import json
import threading
import time
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import MappingProxyType as Frozen
from urllib.request import ProxyHandler, build_opener

import pytest

from hfplugins import UsageError

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
ROWS = kit.rows(100, 116)
PERFECT = {"eval_score": 1}


class Service(HTTPServer):
    """`fault(text)` gives a status or a body in place of the answer, or False. `paid` counts each text's answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.fault, self.paid, self.requests, self.waits = lambda text: False, Counter(), 0, []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests += 1
        if (answer := self.server.fault(text)) is False:
            self.server.paid[text] += 1
            (answer,) = kit.served([text])
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


def ask(texts, url, **options):
    opener = build_opener(ProxyHandler({}))
    return [json.load(opener.open(url, text.encode())) for text in texts]


@pytest.fixture
def service(monkeypatch):
    with Service() as server:
        monkeypatch.setattr(time, "sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.target = partial(ask, url=f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def score(target, folder=None, rows=ROWS, **settings):
    return kit.trainer(target=target, output_dir=folder, **settings).evaluate(rows, prompt=kit.BEST)


@pytest.mark.parametrize("blank", ["", " \n", None, "<think>Hm.</think>\n"])
def test_a_time_of_blanks_gives_no_score_and_is_not_kept(service, tmp_path, blank):
    service.fault = lambda text: blank
    with pytest.raises(UsageError, match="blank"):
        score(service.target, tmp_path)
    service.fault = lambda text: False
    assert score(service.target, tmp_path) == PERFECT


@pytest.mark.parametrize("fault", ["", None, 400])
def test_a_text_that_fails_for_good_is_left_out_and_no_other_is_paid_for_twice(service, tmp_path, fault, caplog):
    service.fault = lambda text: fault if "115" in text else False
    assert score(service.target, tmp_path) == PERFECT | {"eval_unanswered": 1}
    assert "Input : 115" in caplog.text
    service.fault = lambda text: False
    assert score(service.target, tmp_path) == PERFECT
    assert list(service.paid.values()) == [1] * 16


def test_a_batch_that_raised_is_sent_again_text_by_text(service):
    service.fault = lambda text: 400 if "115" in text else False
    assert score(service.target, target_batch_size=16) == PERFECT | {"eval_unanswered": 1}
    assert max(service.paid.values()) == 2


def test_the_waits_outlast_a_limit_per_minute_as_often_as_it_is_met(service):
    used = Counter()

    def limit(text):
        used[minute := sum(service.waits) // 60] += 1
        return 429 if used[minute] > 2 else False

    service.fault = limit
    assert score(service.target) == PERFECT
    assert list(service.paid.values()) == [1] * 16


def test_an_outage_late_in_the_scoring_is_an_error_and_costs_few_calls(service, tmp_path):
    rows = kit.rows(100, 300)
    service.fault = lambda text: 503 if len(service.paid) >= 120 else False
    with pytest.raises(UsageError, match="503"):
        score(service.target, tmp_path, rows)
    assert service.requests < 200
    with (tmp_path / "target_answers/rank0.jsonl").open("r+") as file:  # a crash cut the last line short
        file.truncate(len(file.read()) - 5)
    service.fault = lambda text: False
    assert score(service.target, tmp_path, rows) == score(service.target, tmp_path, rows) == PERFECT
    assert Counter(service.paid.values()) == {1: 199, 2: 1}


def test_a_search_goes_on_past_rows_that_are_never_answered_and_waits_once_for_each(service, tmp_path, capsys):
    refused = kit.trainer().task.scored[0].input, 25, 40
    service.fault = lambda text: 400 if any(f": {number}\n" in text for number in refused) else False
    built = kit.trainer(target=service.target, seed_prompts=[kit.BEST], output_dir=tmp_path, target_retries=1)
    built.train()
    best = {"source": "seed", "prompt": kit.BEST, "validation": 1, "test": 1}
    assert built.prompts[0] == best | {"unanswered": {"validation": 1, "test": 1}}
    assert json.loads((tmp_path / "prompts.json").read_text())["prompts"] == built.prompts
    assert "unanswered" in capsys.readouterr().out
    assert max(kit.logged(built, "search/unanswered")) > 0
    assert (len(service.waits), set(service.paid.values())) == (3, {1})


def test_a_request_of_a_few_refused_rows_is_no_outage_while_the_target_answers_others(service):
    built = kit.trainer(target=service.target, target_retries=0)
    target, (first, *refused) = built._search.target, built.task.scored[:3]
    service.fault = lambda text: False if f": {first.input}\n" in text else 400
    assert target.score([("Go.", first)]) != [None]
    assert target.score([("Go.", row) for row in refused], in_race=True) == [None, None]
    service.fault = lambda text: 503
    with pytest.raises(UsageError, match="503"):
        target.score([("Stop.", row) for row in refused], in_race=True)


@pytest.mark.parametrize("refused", ["rows", "prompt"])
def test_a_race_goes_on_past_a_third_of_its_rows_or_its_first_prompt_being_refused(service, refused):
    (first := kit.trainer()).train()
    rows, prompt = [row.input for row in first.task.scored[:5]], next(iter(first._findings.race.outcomes))
    parts = [f": {row}\n" for row in rows] if refused == "rows" else [f"{prompt}\n"]
    service.fault = lambda text: 400 if any(part in text for part in parts) else False
    (built := kit.trainer(target=service.target, target_retries=0)).train()
    assert built.improved


def test_a_prompt_does_not_win_by_getting_answers_to_the_easy_rows_alone(service):
    service.fault = lambda text: "" if text.startswith("z?") and int(text.split()[3]) // 2 % 4 else False
    built = kit.trainer(kit.agent("a"), service.target, seed_prompts=["z?", "zzz"], max_steps=1)
    built.train()
    assert [(each["prompt"], each["validation"]) for each in built.prompts[::4]] == [("zzz", 0.75), ("z?", None)]


def says(texts, model="odd", **options):
    return [json.dumps([model, options])] * len(texts)


class Client:
    def __init__(self, model):
        self.options, self.calls = {"model": model}, 0

    def __call__(self, texts):
        self.calls += 1
        return says(texts, self.options["model"])


class Slotted:
    __slots__ = ("model",)

    def __init__(self, model):
        self.model = model

    def __call__(self, texts):
        return says(texts, self.model)


class Chatting:
    def __init__(self, system):
        self.messages = [{"role": "system", "content": system}]

    def __call__(self, texts):
        self.messages[1:] = [{"role": "user", "content": texts[0]}]
        return says(texts, self.messages[0]["content"])


def closure(model):
    return lambda texts: says(texts, model)


def script(source):
    exec(source, namespace := {"says": says, "__name__": "script"})
    return namespace["target"]


CONFIGURATIONS = {
    "an argument": lambda word: partial(says, model=word),
    "extra_body": lambda word: partial(says, model="", extra_body={"lora": {"name": word}}),
    "model_key": lambda word: partial(says, model="", model_key=word),
    "a list": lambda word: partial(says, model="", stop=[word]),
    "an attribute": Client,
    "a method": lambda word: Client(word).__call__,
    "a closure": closure,
    "a slot": Slotted,
    "a reused list": Chatting,
    "a read-only mapping": lambda word: partial(lambda texts, body: says(texts, **body), body=Frozen({"model": word})),
    "a global": lambda word: script(f"MODEL = {word!r}\ndef target(texts): return says(texts, MODEL)"),
    "the code": lambda word: script(f"def target(texts): return says(texts, {word!r})"),
}
ODD = [row for row in ROWS if row["output"] == "odd"]


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_each_configuration_has_its_own_answers(tmp_path, kind):
    scores = [score(CONFIGURATIONS[kind](word), tmp_path, ODD)["eval_score"] for word in ("odd", "even", "odd")]
    assert scores == [1, 0, 1]
    assert len((tmp_path / "target_answers/rank0.jsonl").read_text().split("\n")[1:]) == 2 * len(ODD)


@pytest.mark.parametrize("name", ["'TOY_MODEL'", "NAME"])
def test_a_model_that_the_environment_names_has_its_own_answers(tmp_path, monkeypatch, name):
    target = script(f"import os\nNAME = 'TOY_MODEL'\ndef target(texts): return says(texts, os.environ[{name}])")
    built = kit.trainer(target=target, output_dir=tmp_path)
    for word, expected in (("odd", 1), ("even", 0)):
        monkeypatch.setenv("TOY_MODEL", word)
        assert built.evaluate(ODD, prompt="Go.") == {"eval_score": expected}


def test_a_count_of_calls_is_no_setting(tmp_path):
    for client in (used := Client("odd"), used, new := Client("odd")):
        assert score(client, tmp_path, ODD) == PERFECT
    assert used.calls <= len(ODD) and new.calls == 0


def test_a_new_key_keeps_the_answers_and_no_setting_is_written_in_clear(service, tmp_path):
    for key in ("sesame-1", "sesame-2"):
        options = {
            "api_key": key,
            "headers": {"Authorization": key, "X-Sesame": "sesame"},
            "timeout": len(service.paid),
        }
        score(partial(service.target, **options), tmp_path)
    assert service.requests == 16
    assert "sesame" not in (tmp_path / "target_answers/rank0.jsonl").read_text().lower()


def test_a_per_input_search_that_resumes_with_another_target_reports_no_score_of_the_first(tmp_path):
    settings = {"per_input": True, "seed_prompts": ["Go."], "meta_prompt": "{prompt} {input}", "max_steps": 2}
    settings |= {"output_dir": tmp_path, "save_steps": 1, "eval_dataset": ODD}
    kit.trainer(target=Client("odd"), **settings).train()
    (resumed := kit.trainer(target=Client("even"), **settings)).train(tmp_path / "checkpoint-1")
    assert {each["validation"] for each in resumed.prompts} == {0}


def write_version_1(folder, function, answers, arguments=None):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    name = f"{function.__module__}:{function.__qualname__}"
    name += "" if arguments is None else f" with arguments {digest(repr(arguments))[:8]}"
    answers = {digest(f"{kit.BEST}\nInput : {text}\nOutput : ")[:32]: answer for text, answer in answers.items()}
    (folder / "target_answers").mkdir()
    line = json.dumps({"format_version": 1, "target": name, "answers": answers})
    (folder / "target_answers/rank0.jsonl").write_text(f"\n{line}")


def test_of_version_1_the_answers_are_used_and_the_blanks_are_asked_again(service, tmp_path):
    answers = {row["input"]: row["output"] for row in ROWS} | {"100": "", "101": " "}
    write_version_1(tmp_path, ask, answers, list(service.target.keywords.items()))
    assert score(service.target, tmp_path) == score(service.target, tmp_path) == PERFECT
    assert service.requests == 2


def test_version_1_answers_serve_one_configuration(tmp_path):
    write_version_1(tmp_path, Client, {row["input"]: "odd" for row in ODD})
    clients = [Client(word) for word in ("odd", "even", "odd")]
    assert [(score(each, tmp_path, ODD)["eval_score"], each.calls) for each in clients] == [(1, 0), (0, 8), (1, 0)]


@pytest.mark.parametrize("kind", ["extra_body", "model_key"])
def test_version_1_answers_are_not_used_where_their_name_left_a_setting_out(tmp_path, kind):
    write_version_1(tmp_path, says, {row["input"]: "even" for row in ODD}, [("model", "")])
    assert score(CONFIGURATIONS[kind]("odd"), tmp_path, ODD) == PERFECT
