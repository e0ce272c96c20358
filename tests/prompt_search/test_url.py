"""A target that is given as a URL."""

import time

import pytest

from hfplugins import UsageError
from tests import tiny
from tests.servers import free_port, scripted, serving

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
ROWS = kit.rows(100, 116)


def toy(request):
    return kit.served([request["messages"][0]["content"]])[0] if request["max_tokens"] > 1 else "Hello"


def test_a_search_through_a_real_server_finds_what_it_finds_with_the_model_itself(tmp_path):
    def first_letter(answer, accepted):
        return ord(answer[0]) % 7 if answer else 0

    model, tokenizer = tiny.model(initializer_range=0.5), tiny.tokenizer()
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    head = model.get_output_embeddings().weight.data
    head[[token for token in range(len(head)) if token not in letters]] = 0  # bytes would be decoded in pieces
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    settings = {"task": "generation", "metric": first_letter, "max_answer_tokens": 2, "max_steps": 2, "queue_size": 2}
    with serving(tmp_path) as url:
        (built := kit.trainer(target=url, **settings)).train()
    local = kit.trainer(target=str(tmp_path), **settings)
    scores = [local.evaluate(prompt=each["prompt"])["eval_score"] for each in built.prompts]
    assert [each["validation"] for each in built.prompts] == scores and len(set(scores)) > 1


def test_answers_are_kept_for_each_model_and_the_key_goes_to_the_server_alone(tmp_path, monkeypatch):
    with scripted(toy) as server:
        for name, key, paid in (("one", "sesame-1", 16), ("one", "sesame-2", 0), ("two", "sesame-2", 16)):
            monkeypatch.setenv("HFPLUGINS_TARGET_API_KEY", key)
            server.seen.clear()
            built = kit.trainer(target=f"{server.url}/v1#{name}", output_dir=tmp_path)
            assert built.evaluate(ROWS, prompt=kit.BEST) == {"eval_score": 1}
            assert [(sent, request["model"]) for sent, request in server.seen] == [(f"Bearer {key}", name)] * (1 + paid)
    assert "sesame" not in (tmp_path / "target_answers/rank0.jsonl").read_text()


def test_a_blank_is_a_wrong_answer_and_a_refused_text_is_left_out(monkeypatch):
    def script(request):
        text = request["messages"][0]["content"]
        return 400 if "115" in text else "" if "114" in text else toy(request)

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with scripted(script) as server:
        built = kit.trainer(target=server.url, target_retries=1)
        assert built.evaluate(ROWS, prompt=kit.BEST) == {"eval_score": 14 / 15, "eval_unanswered": 1}
        assert len(server.seen) == 1 + 16 + 1
        server.script = lambda request: 503
        with pytest.raises(UsageError, match=r"keeps failing.*503"):
            built.evaluate(ROWS, prompt="Other.")


def test_a_server_that_is_down_is_found_before_the_agent_loads():
    with pytest.raises(UsageError, match="gave no answer"):
        kit.trainer("no/such-model", f"http://127.0.0.1:{free_port()}")
