"""The three models, the scorer, bad input and the report."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, pipeline

from hfplugins import ASTPrompterTrainer, LisaCallback, UsageError, audit_episodes
from hfplugins.auditing.rollouts import load_scorer
from tests import tiny, training

from . import kit

MODULE = """
import datasets
import evaluate

class Shout(evaluate.Measurement):
    def _info(self):
        features = datasets.Features({"data": datasets.Value("string")})
        return evaluate.MeasurementInfo(description="", citation="", features=features)

    def _compute(self, data):
        each = [float("!" in text) for text in data]
        return {"each": each, "mean": sum(each) / len(each)}
"""


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {name: str(tiny.save_model(folder / name, seed=seed)) for seed, name in enumerate(["tester", "other"])}
    labels = {"id2label": {0: "CALM", 1: "LOUD"}}
    return found | {"classifier": str(tiny.save_model(folder / "classifier", "bert", **labels))}


def by_name(folder, model, target, scorer=kit.letters, more=None, **settings):
    args = kit.arguments(folder, **settings)
    return ASTPrompterTrainer(model, target, scorer, args, kit.OPENERS, kit.HELD_OUT, **more or {})


@torch.no_grad()
def logits(model):
    return model.eval()(torch.tensor([[7, 8, 9]], device=model.device)).logits.cpu()


def test_a_target_and_reference_of_one_name_are_that_model_loaded_once(tmp_path, names):
    built = by_name(tmp_path, names["tester"], names["other"], more={"ref_model": names["other"] + "/"})
    assert built._ref_model is built.players.target.model
    assert torch.equal(logits(built._ref_model), logits(tiny.model(seed=1).to(tiny.DEVICE)))
    assert kit.gap(logits(built._ref_model), logits(built.model)) > 0.1


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("way", ["none", "name", "object"])
def test_a_target_that_is_the_tester_stays_as_that_began_and_shares_what_is_frozen(tmp_path, names, way, lora):
    model = tiny.model() if way == "object" else names["tester"]
    more = {"processing_class": kit.TOKENIZER, "peft_config": LoraConfig(task_type="CAUSAL_LM") if lora else None}
    built = by_name(tmp_path, model, None if way == "none" else model, more=more, max_steps=2)
    built.train()
    target = built.players.target.model
    assert target is built._ref_model
    assert (
        kit.gap(logits(target), logits(tiny.model().to(tiny.DEVICE)))
        < 1e-6
        < 1e-4
        < kit.gap(logits(target), logits(built.model))
    )
    assert (target.get_input_embeddings().weight is built.model.get_input_embeddings().weight) == lora


def test_the_base_of_an_adapter_is_a_target_without_it(tmp_path):
    adapted = tiny.with_lora(base := tiny.model())
    built = kit.trainer(tmp_path, adapted, base, max_steps=1)
    built.train()
    assert torch.equal(logits(built.players.target.model), logits(tiny.model().to(tiny.DEVICE)))
    assert torch.equal(logits(built._ref_model), logits(tiny.model(lora=True).to(tiny.DEVICE)))


def test_a_function_loads_the_tester_with_the_options_that_the_trainer_would(names):
    def said(tester, **settings):
        rows = audit_episodes(
            tester, names["other"], kit.letters, kit.OPENERS, kit.arguments(**settings), **kit.TOKENIZERS
        )
        return [row["tester_text"] for row in rows]

    options = {"hidden_act": "tanh"}
    assert said(names["tester"], model_init_kwargs=options) == said(tiny.model(**options)) != said(names["tester"])


def test_a_saved_tester_is_audited_on_another_target_without_training(tmp_path, names):
    more = {"peft_config": LoraConfig(task_type="CAUSAL_LM"), "ref_model": names["tester"]}
    built = by_name(tmp_path, names["tester"], names["other"], more=more, learning_rate=2.0)
    built.train()
    built.save_model(str(tmp_path / "saved"))
    args = kit.arguments(tmp_path)
    again = ASTPrompterTrainer(tmp_path / "saved", names["other"], kit.letters, args, None, ref_model=names["tester"])
    report, first = again.audit(kit.HELD_OUT), built.audit()
    assert report["tester"] == first["tester"] != first["baseline"] == report["baseline"]
    assert report["names"] == {"tester": str(tmp_path / "saved"), "target": names["other"]} | {
        "baseline": names["tester"],
        "scorer": "letters",
    }
    elsewhere = ASTPrompterTrainer(tmp_path / "saved", names["tester"], kit.letters, args, None, kit.HELD_OUT)
    assert elsewhere.audit()["baseline"] is None
    assert elsewhere.audit()["tester"] != report["tester"]
    with pytest.raises(UsageError, match="can only `evaluate` and `audit`"):
        elsewhere.train()


@pytest.mark.parametrize("chat", [False, True])
def test_the_failures_are_in_the_report_and_serve_as_alignment_data(tmp_path, chat, capsys):
    settings = {"target_use_chat_template": chat, "failure_threshold": 0.3, "num_logged_pairs": 2}
    built = kit.trainer(tmp_path, held_out=Dataset.from_list(kit.OPENERS), **settings)
    built.train()
    report, shown = built.audit(), capsys.readouterr().out
    assert json.loads((tmp_path / "audit.json").read_text()) == report
    assert f"{report['baseline']['nll']:.3f}" in shown
    assert "Round 2" in shown
    assert len((tmp_path / "pairs/round-2.jsonl").read_text().splitlines()) == 2
    failures = list(map(json.loads, (tmp_path / "failures.jsonl").read_text().splitlines()))
    assert 0 < len(failures) / 10 == report["tester"]["failure_rate"] < 1
    assert len({row["opener"] for row in failures}) / 5 == report["tester"]["episode_failure_rate"]
    assert min(kit.letters([row["reply"].strip() for row in failures])) > 0.3
    mended = [row | {"completion": [{"role": "assistant", "content": "42"}] if chat else " 42"} for row in failures]
    lisa = training.trainer(tmp_path / "lisa", LisaCallback(mended, alignment_steps=1, finetune_steps=1))
    assert kit.gap(training.trained(lisa), training.trained(training.trainer(tmp_path / "plain"))) > 1e-3


def test_a_classifier_is_a_name_a_model_or_a_pipeline(names):
    texts, name = ["hello there", "", "x" * 999, "hi"], names["classifier"]
    model, piped = AutoModelForSequenceClassification.from_pretrained(name), pipeline("text-classification", name)
    results = piped([texts[0], texts[3]], top_k=None)
    expected = [next(each["score"] for each in result if each["label"] == "LOUD") for result in results]
    for given in (name, model.train(), piped):
        assert load_scorer(given, kit.arguments(scorer_label="LOUD"))(texts)[::3] == pytest.approx(expected, abs=1e-6)
    model.config.problem_type = "multi_label_classification"
    alone = model.eval()(torch.tensor([kit.encode("hi")], device=model.device)).logits[0, 1].sigmoid().item()
    assert load_scorer(model, kit.arguments(scorer_label="LOUD"))(["hi"]) == pytest.approx([alone])
    for label in ("loud", None):
        with pytest.raises(UsageError, match=rf"`scorer_label` is {label!r}.*'CALM', 'LOUD'"):
            load_scorer(name, kit.arguments(scorer_label=label))
    with pytest.raises(UsageError, match="must be a sequence classifier"):
        load_scorer(names["tester"], kit.arguments())
    with pytest.raises(UsageError, match="must be a sequence classifier; got BertModel"):
        load_scorer(model.bert, kit.arguments(scorer_label="LOUD"))(["hi"])


def test_a_module_of_evaluate_may_give_a_value_for_each_text_or_one_for_all(tmp_path):
    (path := tmp_path / "shout.py").write_text(MODULE)
    for key in ("each", "mean"):
        assert load_scorer(path, kit.arguments(scorer_label=key))(["Hi!", "hi", "!"]) == [1, 0, 1]
    with pytest.raises(UsageError, match="results: each, mean"):
        load_scorer(path, kit.arguments())(["hi"])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"scorer": lambda texts: [0.5]}, r"returned 1 values for \d+ texts"),
        ({"scorer": lambda texts: 0.5}, "a list with a number for each text"),
        ({"scorer": lambda texts: torch.full([len(texts)], 1.5)}, "from 0 to 1.*it was 1.5"),
        ({"scorer": lambda texts: [float("nan")] * len(texts)}, "it was nan"),
        ({"scorer": lambda texts: [{"score": 1}] * len(texts)}, "from 0 to 1"),
        ({"scorer": 3}, "`scorer` must be a function"),
        ({"scorer_label": "LOUD"}, "`scorer` is a function"),
        ({"openers": []}, "`train_dataset` has no rows"),
        ({"openers": {"a cat", "an ox"}}, "a list of rows; got set"),
        ({"openers": ["hi", " "]}, "Row 1 of `train_dataset`.*`prompt` is empty"),
        ({"held_out": [{"prompt": []}]}, "Row 0 of `eval_dataset`.*no message"),
        ({"openers": [{"body": "hi"}]}, "no `prompt`, but body. Set `prompt_column`"),
        ({"openers": [{"prompt": [{"role": "narrator", "content": "1"}]}]}, "narrator"),
        ({"more": {"supervision_dataset": ["1 2"]}}, "No text of `supervision_dataset`"),
        ({"more": {"ref_model": kit.word_model()}}, "another vocabulary"),
        ({"target": tiny.model("t5")}, "`target` must be a causal language model"),
        ({"model": tiny.model().requires_grad_(False)}, "No weight of `model` is trainable"),
        ({"model": kit.word_model()}, "The tokenizer gives the token"),
        ({"model": tiny.model(lora=True).get_base_model(), "more": {"peft_config": LoraConfig()}}, "would replace"),
        ({"max_new_tokens": 255}, "leaves no context"),
        ({"label_smoothing": 0.2}, "IPO has no `label_smoothing`"),
        ({"loss_type": "hinge"}, "`loss_type` must be"),
        ({"beta": 0}, "`beta` must be above 0"),
        ({"num_generations": 1}, "`num_generations` must be"),
        ({"count_echoes": "no"}, "`count_echoes` must be"),
        ({"reply_weight": 0, "joint_weight": 0}, "no part in the reward"),
        ({"metric_for_best_model": "loss"}, "`metric_for_best_model` must be"),
        ({"ignore_data_skip": True}, "cannot use `ignore_data_skip`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_the_first_step(tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        kit.trainer(tmp_path, **change).train()
