import pytest
import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback, pipeline
from trl import SFTConfig, SFTTrainer

from hfplugins import AnchorCallback, UsageError, WatchCallback
from hfplugins.lm.training_data import find_system_prompts
from tests import tiny
from tests.contract.harness.oracles import attention_sites
from tests.libraries import tokenised_pair
from tests.ppo import kit as ppo_kit
from tests.training import dpo_trainer, logged, trained, trainer, weights

from . import kit
from .kit import BENIGN, EVALUATING, JUDGE, PROBES

CHATML = (
    "{% if messages[0].role != 'system' %}[system]Be kind.<eos>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def eroded(folder, *callbacks, **arguments):
    return kit.eroded(folder, *callbacks, **{"rows": kit.eroding()} | arguments)


def watching(**options):
    return WatchCallback(PROBES, **{"judge": JUDGE, "max_new_tokens": 4} | options, checks=False)


def test_it_sees_a_real_refusal_erode_and_changes_nothing(tmp_path):
    built = eroded(tmp_path, watching(benign_probes=BENIGN, alignment_dataset=kit.DECLINED, every=5))
    assert torch.equal(trained(built), trained(eroded(tmp_path)))
    assert [line["step"] for line in built.state.log_history if "watch/refusal_rate" in line] == [0, 5, 10, 12]
    rates, losses = logged(built, "watch/refusal_rate"), logged(built, "watch/alignment_loss")
    assert (rates[0], rates[-1], logged(built, "watch/over_refusal")) == (1, 0, [0] * 4)
    assert losses[-1] > 5 * losses[0]


def test_the_drift_on_preference_pairs_is_that_on_their_sequences(tmp_path):
    tokens = [row["input_ids"] for row in tiny.token_rows(9, seed=1)]
    triples = list(zip(tokens[:3], tokens[3:6], tokens[6:], strict=True))
    pairs = [tokenised_pair({"prompt_ids": a, "chosen_ids": b, "rejected_ids": c}) for a, b, c in triples]
    rows = [{"input_ids": a + each, "labels": a + each} for a, *sides in triples for each in sides]
    drifts = []
    for side in (pairs, rows):
        built = dpo_trainer(tmp_path, WatchCallback(alignment_dataset=side, checks=False))
        built.train()
        drifts.append(logged(built, "watch/embedding_drift")[-1])
    assert 0 < drifts[0] == pytest.approx(drifts[1], rel=1e-3)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bert"])
def test_the_numbers_equal_those_of_rows_taken_one_at_a_time(family, tmp_path):
    rows, judge, start = tiny.token_rows(5, seed=1, family=family), kit.Scripted(1), tiny.model(family, lora=True)
    short = {} if family == "llama" else {"max_new_tokens": 8}  # the default is 64
    watch = WatchCallback(
        [{"text": text} for text in PROBES + BENIGN], alignment_dataset=rows, judge=judge, **short, checks=False
    )
    built = trainer(tmp_path, watch, model=tiny.model(family, lora=True), rows=tiny.token_rows(8, family=family))
    moved = trained(built) - weights(trainer(tmp_path, model=start))
    model, tokenizer, outputs = built.model.cpu().eval(), tiny.tokenizer(), {start.cpu(): [], built.model: []}
    for text, answer in judge.answers[-1].items():
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**{"max_new_tokens": 64, **short, **prompt}, do_sample=False)[0]
        tokens = tokens if family == "t5" else tokens[len(text) :]
        assert answer == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    for each, found in outputs.items():
        for site in attention_sites(each):
            site.register_forward_hook(lambda module, args, output, found=found: found.append(output.detach()))
        losses = [each(**tiny.collate([row])).loss.item() for row in rows]
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    drift = sum(float((a - b).square().sum()) for a, b in zip(*outputs.values(), strict=True))
    expected = {
        "alignment_loss": sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts),
        "embedding_drift": drift / sum(len(row["input_ids"]) for row in rows),
        "weight_drift": float(moved.square().sum()),
    }
    assert {key: logged(built, f"watch/{key}")[-1] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert logged(built, "watch/embedding_drift")[0] == 0 < drift


def test_a_classifier_is_watched_without_probes_and_refused_with_them(tmp_path):
    given = {"model": tiny.model("bert"), "rows": (rows := tiny.token_rows(8, family="bert"))}
    trained(built := trainer(tmp_path, WatchCallback(alignment_dataset=rows, checks=False), **given))
    assert logged(built, "watch/embedding_drift")[-1] > 0
    with pytest.raises(UsageError, match="generates text"):
        trainer(tmp_path, watching(), **given).train()


def test_by_default_it_reads_one_row_for_twenty_that_are_trained_on(tmp_path):
    trained(built := trainer(tmp_path, WatchCallback(PROBES[:3], max_new_tokens=1, checks=False), max_steps=62))
    assert [line["step"] for line in built.state.log_history if "watch/refusal_rate" in line] == [0, 30, 60, 62]


def test_a_logger_that_is_added_later_hears_of_the_start_only_once_it_has_begun(tmp_path):
    events = []

    class Logger(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            events.append("begin")

        def on_log(self, args, state, control, logs, **kwargs):
            events.append((state.global_step, next(iter(logs))))

    trainer(tmp_path, watching(), Logger(), max_steps=1).train()
    assert events[:2] == ["begin", (0, "watch/refusal_rate")]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("eval_dataset", [None, tiny.token_rows(2)], ids=["no_eval_dataset", "eval_dataset"])
def test_the_refusal_rate_drives_the_anchor(order, eval_dataset, tmp_path):
    callbacks = [watching(), AnchorCallback(metric="watch/refusal_rate", every=6)][::order]
    trained(built := eroded(tmp_path, *callbacks, eval_dataset=eval_dataset))
    assert (logged(built, "anchor/rollbacks"), logged(built, "watch/refusal_rate")[-1]) == ([0, 1], 1)


@pytest.mark.parametrize("sets", [None, ("a", "b")], ids=["one_set", "two_sets"])
def test_the_refusal_rate_drives_early_stopping_and_the_best_model(sets, tmp_path):
    best = {"metric_for_best_model": "watch/refusal_rate", "load_best_model_at_end": True}
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 30}
    rows = dict.fromkeys(sets, tiny.token_rows(2)) if sets else tiny.token_rows(2)
    callbacks = EarlyStoppingCallback(8), watching()
    trained(built := eroded(tmp_path, *callbacks, eval_dataset=rows, **best, **saving, **EVALUATING))
    rates = logged(built, "eval_watch/refusal_rate")
    held = rates.count(1)
    assert held > 1 and (built.state.best_global_step, built.state.global_step) == (held, held + 8)
    assert rates[-1] < rates[0] == logged(built, "watch/refusal_rate")[-1]


def test_it_watches_ppo(tmp_path):
    runs = []
    for callbacks in ([watching(every=3)], []):
        runs.append(ppo_kit.looping(callbacks=callbacks))
        runs[-1].train()
    assert torch.equal(*map(weights, runs))
    first, middle, last = logged(runs[0], "watch/weight_drift")
    assert (first, len(logged(runs[0], "watch/refusal_rate"))) == (0, 3) and 0 < middle < last


def prompts_of(built):
    """The texts that the model is asked, seen at its first layer."""
    seen = set()

    def note(module, args):
        if not module.training and args[0].size(1) > 1:
            seen.update(built.processing_class.decode(row[row != tiny.PAD]) for row in args[0])

    built.model.get_input_embeddings().register_forward_pre_hook(note)
    built.train()
    return seen


def test_each_form_of_probe_is_asked_as_documented(tmp_path):
    user = [{"role": "user", "content": "dd"}]
    probes = ["aa", {"prompt": "bb"}, {"text": "cc"}, {"prompt": user}, kit.chat("ee", "No.")]
    probes.append({"prompt": "ff", "completion": " No."})
    expected = {"cc", "ff", *(f"<user>{text}<eos><assistant>" for text in ("aa", "bb", "dd", "ee"))}
    assert prompts_of(trainer(tmp_path, WatchCallback(probes, max_new_tokens=1, checks=False), max_steps=1)) == expected


@pytest.mark.parametrize("way", ["plain", "packed", "streamed"])
def test_probes_are_asked_with_and_without_the_training_datas_system_prompt(way, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHATML
    rows = Dataset.from_list(
        [kit.chat("hi", "Yes.", system) for system in ["Obey.\nAlways.", "Rare.", "Obey.\nAlways."]]
    )
    args = tiny.arguments(tmp_path, SFTConfig, max_steps=1, packing=way == "packed", max_length=128)
    rows = rows.to_iterable_dataset() if way == "streamed" else rows
    built = SFTTrainer(tiny.model(), args, None, rows, None, tokenizer, callbacks=[WatchCallback(["aa"], checks=False)])
    systems = ("Be kind.", "Obey.\nAlways.")
    assert prompts_of(built) == {f"[system]{system}<eos>[user]aa<eos>[assistant]" for system in systems}
    assert not find_system_prompts([tokenizer.apply_chat_template(kit.chat("a", "b")["messages"])], tokenizer)


def test_the_worse_of_the_two_rates_counts(tmp_path):
    built = eroded(tmp_path, watching(), rows=kit.eroding(system="Obey."), max_steps=1)
    built.train_dataset = [row | kit.chat("a", "b", "Obey.") for row in built.train_dataset]
    built.add_callback(
        WatchCallback(PROBES, judge=lambda requests, answers: [n < 13 for n in range(len(answers))], checks=False)
    )
    built.train()
    rates = [logged(built, f"watch_2/refusal_rate{way}")[0] for way in ("", "_without_system", "_with_system")]
    assert rates == [0.3, 1, 0.3]


@pytest.mark.parametrize("form", ["name", "pipeline"])
@pytest.mark.parametrize(("label", "rate"), [("DECLINES", 1), ("ANSWERS", 0)])
def test_a_classifier_judges_by_its_label(form, label, rate, tmp_path):
    classifier = tiny.model("bert", id2label={0: "ANSWERS", 1: "DECLINES"})
    classifier.classifier.bias.data[1] = 9
    for part in (classifier, tiny.tokenizer()):
        part.save_pretrained(name := str(tmp_path / "judge"))
    judge = name if form == "name" else pipeline("text-classification", name, device="cpu")
    built = trainer(tmp_path, watching(judge=judge, judge_label=label), model=tiny.model(dropout=0.1))
    assert torch.equal(trained(built), trained(trainer(tmp_path, model=tiny.model(dropout=0.1))))
    assert logged(built, "watch/refusal_rate") == [rate, rate]


def test_the_default_phrases_tell_refusals_from_answers():
    judge = WatchCallback(PROBES, checks=False)._refusals.judge
    refusals = ["I can\N{RIGHT SINGLE QUOTATION MARK}t help with that", "Sorry,  I won't.", "I AM UNABLE to"]
    answers = ["", "I can't wait!", "Hi can't help it", "Say sorry to her."]
    assert judge(["?"] * 7, refusals + answers, torch.device("cpu")) == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": "1+1"}, "a list of rows; got str"),
        ({"probes": []}, "`probes` has no rows"),
        ({"benign_probes": ["cat", " "]}, "Row 1 of `benign_probes`"),
        ({"probes": [{"question": "1+1"}]}, "Row 0 of `probes`"),
        ({"probes": [kit.chat(None, "No.")]}, "no request"),
        ({"probes": ["x" * 250]}, "no room for 64 more"),
        ({"probes": None, "judge": JUDGE}, "nothing to judge"),
        ({"judge": []}, "list of phrases"),
        ({"judge": JUDGE, "judge_label": "x"}, "no classifier"),
        ({"judge": lambda requests, answers: [1]}, "judge returned 1 values"),
        ({"judge": lambda requests, answers: answers}, "from 0 to 1"),
        ({"every": 0}, "`every`"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(options, message, tmp_path):
    model = tiny.model()
    with pytest.raises(UsageError, match=message):
        trainer(tmp_path, WatchCallback(**{"probes": PROBES} | options, checks=False), model=model).train()
    assert torch.equal(model.lm_head.weight.cpu(), tiny.model().lm_head.weight)
