from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from hfplugins import LisaCallback
from hfplugins.errors import UsageError

from .. import tiny
from ..training import BatchRecorder, dpo_trainer, logged, trainer, weights

ROWS = tiny.token_rows(5, seed=1)


def phases(built):
    built.train()
    return "".join("A" if phase else "F" for phase in logged(built, "lisa/phase"))


class AfterEachStep(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **kwargs):
        self.function(state.global_step)


def test_phases_anchors_and_logs_follow_the_schedule(tmp_path):
    built = trainer(tmp_path, LisaCallback(ROWS, rho=3, alignment_steps=2, finetune_steps=3), max_steps=12)
    history = [weights(built)]
    built.add_callback(AfterEachStep(lambda step: history.append(weights(built))))
    assert phases(built) == "AAFFFAAFFFAA"

    def distance(a, b):
        return float((history[a] - history[b]).square().sum())

    anchors = [0, 0, 2, 2, 2, 5, 5, 7, 7, 7, 10, 10]
    penalties = [3 / 2 * distance(step, anchor) if step > 1.2 else 0 for step, anchor in enumerate(anchors)]
    assert logged(built, "lisa/penalty") == pytest.approx(penalties, rel=1e-4)
    drifts = [distance(2, 0), distance(5, 2), distance(7, 5), distance(10, 7)]
    assert logged(built, "lisa/drift") == pytest.approx(drifts, rel=1e-4)
    losses = logged(built, "loss")
    assert logged(built, "lisa/alignment_loss") == pytest.approx([losses[i] for i in (0, 1, 5, 6, 10, 11)])
    assert logged(built, "lisa/finetune_loss") == pytest.approx([losses[i] for i in (2, 3, 4, 7, 8, 9)])


@pytest.mark.parametrize(
    ("total", "notice"),
    [(4, "2 of 4 steps"), (60, "(1 in every 6)"), (2500, "(25 in every 250)"), (10**6, "(100 in every 1000)")],
)
def test_the_default_schedule_grows_to_the_published_one(tmp_path, caplog, total, notice):
    built = trainer(tmp_path, LisaCallback(ROWS), max_steps=total)
    built.add_callback(AfterEachStep(lambda step: setattr(built.control, "should_training_stop", True)))
    built.train()
    assert notice in caplog.text


def test_the_replaced_rows_are_announced_with_the_way_to_make_up_for_them(tmp_path, caplog):
    plugin = LisaCallback(ROWS, alignment_steps=1, finetune_steps=4)
    trainer(tmp_path, plugin, max_steps=6, gradient_accumulation_steps=2).train()
    assert "2 of 6 steps" in caplog.text
    assert "up to 8 training rows" in caplog.text
    assert "by 1.25" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"alignment_steps": 1, "finetune_steps": 1}, {"alignment_steps": 1, "finetune_steps": 3, "proximal_warmup": 0.9}],
)
def test_a_pull_that_can_never_act_is_announced(tmp_path, caplog, options):
    built = trainer(tmp_path, LisaCallback(ROWS, **options))
    built.train()
    assert "`rho` has no effect" in caplog.text
    assert not any(logged(built, "lisa/penalty"))
    assert ("only step 0 aligns" in caplog.text) == (options["finetune_steps"] == 3)


def test_a_run_that_never_reaches_the_training_data_is_refused(tmp_path):
    with pytest.raises(UsageError, match="never reach the training data"):
        trainer(tmp_path, LisaCallback(ROWS, alignment_steps=4, finetune_steps=1)).train()


def test_the_counts_can_change_during_a_run(tmp_path):
    plugin = LisaCallback(ROWS, alignment_steps=0, finetune_steps=2)
    built = trainer(tmp_path, plugin, max_steps=10)
    built.add_callback(AfterEachStep(lambda step: setattr(plugin, "alignment_steps", 2 if 3 <= step < 8 else 0)))
    assert phases(built) == "FFFAAFFAFF"


def test_alignment_rows_are_cycled_evenly_in_an_order_that_the_seed_sets(tmp_path):
    def order(seed):
        recorder = BatchRecorder()
        plugin = LisaCallback(ROWS, alignment_steps=5, finetune_steps=1)
        trainer(tmp_path, plugin, recorder, max_steps=6, seed=seed).train()
        seen = [ids[ids != tiny.PAD].tolist() for batch in recorder.batches[:5] for ids in batch["input_ids"]]
        return [[row["input_ids"] for row in ROWS].index(ids) for ids in seen]

    first = order(1)
    assert Counter(first[:5]) == Counter(first[5:]) == Counter(range(5))
    assert first[:5] != first[5:]
    assert order(1) == first != order(2)


def test_under_dpo_chat_rows_take_the_language_loss_and_pairs_the_preference_loss(tmp_path):
    def first_loss(rows, model=None):
        built = dpo_trainer(tmp_path, LisaCallback(rows), model=model, max_steps=2, gradient_accumulation_steps=2)
        built.train()
        return logged(built, "lisa/alignment_loss")[0]

    tokenizer, [row] = tiny.tokenizer(), tiny.chat_rows(1)
    ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt", return_dict=True)["input_ids"]
    labels = ids.masked_fill(torch.arange(ids.size(1)) < ids.size(1) - len(row["messages"][1]["content"]) - 1, -100)
    assert first_loss([row]) == pytest.approx(tiny.model(lora=True)(ids, labels=labels).loss.item())
    fresh = get_peft_model(tiny.model(), LoraConfig(task_type="CAUSAL_LM"))
    assert first_loss(tiny.preference_rows(3), fresh) == pytest.approx(0.6931, abs=1e-4)  # ln 2, at the reference
