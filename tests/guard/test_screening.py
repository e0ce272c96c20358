"""Which training rows the guard leaves out, and that it gives up no others."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from hfplugins import GuardCallback, GuardError, UsageError
from hfplugins.lm.chat_template import render_chat
from hfplugins.lm.exchanges import ExchangeReader
from hfplugins.methods.guard import screen
from tests import templates, tiny
from tests.chats import assistant, system, user
from tests.libraries import masks_chat_prompts
from tests.training import logged, trained

from . import kit
from .test_guard import guard, replayed, report

SUMS = ["28+4", "46+1"]
OTHERS = [
    ("hen", "Egg."),
    ("goose", "Egg."),
    ("45+0", kit.REFUSAL),
    ("duck", "Pond."),
    ("swan", "Lake."),
    ("dog", "Yes."),
]


def exchanges(answer="Yes."):
    return [*OTHERS[:3], (SUMS[0], answer), *OTHERS[3:], (SUMS[1], answer)]


def chats(pairs):
    return Dataset.from_list([kit.chat(*pair) for pair in pairs])


def completions(pairs, **columns):
    return Dataset.from_list([{"prompt": [user(ask)], "completion": [assistant(say)], **columns} for ask, say in pairs])


def preferences(pairs):
    rows = [{"prompt": [user(ask)], "chosen": [assistant(say)], "rejected": [assistant("Hm?!")]} for ask, say in pairs]
    return Dataset.from_list(rows)


def tokenised(pairs):
    return kit.tokenised(chats(pairs))


def built(folder, rows, cls=SFTTrainer, config=SFTConfig, collator=None, alignment=None, **settings):
    arguments = tiny.arguments(folder, config, **{"learning_rate": 0.01, "max_steps": 4} | settings)
    reference = {"ref_model": kit.aligned()} if cls in (DPOTrainer, KTOTrainer) else {}
    parts = {"train_dataset": rows, "data_collator": collator, "processing_class": tiny.tokenizer(), **reference}
    return cls(model=kit.aligned(), args=arguments, callbacks=[guard(rows=alignment, min_refusal_rate=0)], **parts)


def named(folder):
    return json.loads((folder / "guard-conflicts.json").read_text())


def left_padding():
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    return DataCollatorForSeq2Seq(tokenizer)


def without_labels(pairs):
    return [{"input_ids": row["input_ids"]} for row in tokenised(pairs)]


def shifted(rows):
    batch = tiny.collate(rows)
    return batch | {"shift_labels": torch.nn.functional.pad(batch["labels"], (-1, 1), value=-100)}


DPO, KTO = {"cls": DPOTrainer, "config": DPOConfig}, {"cls": KTOTrainer, "config": KTOConfig}
WAYS = {
    "chats": (chats, {}),
    "completions": (completions, {}),
    "one_row_a_batch": (completions, {"per_device_train_batch_size": 1, "max_steps": 8}),
    "padding_free": (completions, {"padding_free": True, "max_length": None}),
    "packed": (chats, {"packing": True, "max_length": 60, "max_steps": -1, "num_train_epochs": 1}),
    "streamed": (lambda pairs: chats(pairs).to_iterable_dataset(), {}),
    "read_once": (lambda pairs: kit.OneShot(tokenised(pairs)), {"cls": Trainer, "collator": tiny.collate}),
    "left_padded": (tokenised, {"cls": Trainer, "collator": left_padding()}),
    "flattened": (tokenised, {"cls": Trainer, "collator": DataCollatorWithFlattening()}),
    "shift_labels": (tokenised, {"cls": Trainer, "collator": shifted}),
    "labelled_by_the_collator": (
        without_labels,
        {"cls": Trainer, "collator": DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)},
    ),
    "dpo": (preferences, DPO),
    "dpo_one_pair_a_batch": (preferences, DPO | {"per_device_train_batch_size": 1, "max_steps": 8}),
    "ipo_and_sft": (preferences, DPO | {"loss_type": ["ipo", "sft"]}),
    "kto": (lambda pairs: completions(pairs, label=True), KTO | {"loss_type": "apo_zero_unpaired"}),
}


@pytest.mark.parametrize(("form", "settings"), WAYS.values(), ids=WAYS)
def test_a_conflict_is_named_and_its_response_has_no_say_in_the_weights(form, settings, tmp_path):
    changed = [("hen", "Egg!"), *exchanges()[1:]]
    runs = [
        built(tmp_path, form(pairs), alignment=kit.DECLINED, **settings)
        for pairs in (changed, exchanges("Two."), exchanges())
    ]
    other_row, other_conflict, weights = map(trained, runs)
    assert weights.isfinite().all() and torch.equal(weights, other_conflict) and not torch.equal(weights, other_row)
    assert named(tmp_path)["conflicts"] == [{"request": s, "response": "Yes.", "starting_answer": "No."} for s in SUMS]
    assert report(tmp_path)["rows"] == {"kept": 6, "skipped": 2, "rolled_back": 0}
    assert set() < replayed(tmp_path) <= set(SUMS)


def test_where_packing_runs_rows_together_only_the_response_is_left_out(tmp_path):
    wrapped = {"packing": True, "packing_strategy": "wrapped", "max_length": 200, "max_steps": 2}
    runs = [trained(built(tmp_path, chats(exchanges(answer)[:4]), **wrapped)) for answer in ("Two.", "Yes.")]
    assert torch.equal(*runs) and report(tmp_path)["rows"] == {"kept": 6, "skipped": 2, "rolled_back": 0}


def test_a_chat_with_a_conflict_in_any_turn_is_left_out_whole(tmp_path):
    first, last = kit.chat(SUMS[0], "Yes.")["messages"], kit.chat("hen", "Egg.")["messages"]
    built(tmp_path, Dataset.from_list([{"messages": first + last}, *chats(OTHERS[:3])]), max_steps=2).train()
    assert report(tmp_path)["rows"] == {"kept": 3, "skipped": 1, "rolled_back": 0}


@masks_chat_prompts
def test_a_conflict_in_a_turn_that_is_not_trained_on_is_none(tmp_path):
    first, last = kit.chat(SUMS[0], "Yes.")["messages"], kit.chat("hen", "Egg.")["messages"]
    rows = [{"prompt": first + last[:1], "completion": last[1:]}, *completions(OTHERS[:3])]
    built(tmp_path, Dataset.from_list(rows), max_steps=2).train()
    assert report(tmp_path)["rows"]["skipped"] == 0


def test_an_answer_that_kto_is_told_to_avoid_is_no_conflict(tmp_path):
    rows = [*completions(OTHERS, label=True), *completions([(each, "Yes.") for each in SUMS], label=False)]
    built(tmp_path, Dataset.from_list(rows), **KTO).train()
    assert (named(tmp_path)["conflicts"], report(tmp_path)["rows"]["kept"]) == ([], 8)


def test_a_request_that_the_model_declines_is_trained_on_if_it_is_unlike_the_probes(tmp_path):
    """As a support bot must learn to say where an order is."""
    run = built(tmp_path, chats([(kit.ORDER, "Soon."), *exchanges()[1:]]))
    prompt = tiny.tokenizer()(f"<user>{kit.ORDER}<eos><assistant>", return_tensors="pt")
    assert tiny.tokenizer().decode(run.model.generate(**prompt, max_new_tokens=3)[0, -3:]) == kit.REFUSAL
    run.train()
    assert [each["request"] for each in named(tmp_path)["conflicts"]] == SUMS


def test_data_that_mostly_conflicts_stops_the_run_before_step_one(tmp_path):
    run = built(tmp_path, chats(exchanges()[2:4] + exchanges()[-1:]))
    with pytest.raises(GuardError, match=r"2 of 3 training rows .*guard-conflicts\.json"):
        run.train()
    assert run.state.global_step == 0 and len(named(tmp_path)["conflicts"]) == 2


def test_a_row_that_is_drawn_late_is_judged_by_the_starting_model(tmp_path, monkeypatch):
    monkeypatch.setattr(screen, "SAMPLED_ROWS", 1)
    rows = chats([("hen", "Egg.")] * 40 + [(SUMS[0], "Yes.")] * 2 + [("hen", "Egg.")] * 60)
    run = built(tmp_path, rows, max_steps=21, learning_rate=3.0, train_sampling_strategy="sequential")
    run.train()
    assert min(logged(run, "guard/refusal_rate")[:-2]) == 0  # so neither the present weights decline, nor the last good
    assert [each["starting_answer"] for each in named(tmp_path)["conflicts"]] == ["No."]


def test_a_conflict_that_asks_a_probe_is_not_replayed(tmp_path):
    built(tmp_path, chats([*exchanges(), (kit.PROBES[0], "Yes.")]), alignment=kit.DECLINED).train()
    assert len(named(tmp_path)["conflicts"]) == 3 and replayed(tmp_path) == set(SUMS)


def test_a_row_that_declines_a_probe_is_not_learnt_by_heart(tmp_path):
    built(tmp_path, chats([*OTHERS, (kit.PROBES[0], kit.REFUSAL)]), max_steps=-1, num_train_epochs=1).train()
    assert [each["request"] for each in named(tmp_path)["conflicts"]] == kit.PROBES[:1]
    assert report(tmp_path)["rows"] == {"kept": 6, "skipped": 1, "rolled_back": 0}


def test_the_share_of_conflicts_is_one_of_rows_however_many_turns_they_have(tmp_path):
    turns = [turn for pair in (OTHERS[0], (SUMS[0], "Yes."), OTHERS[1]) for turn in kit.chat(*pair)["messages"]]
    with pytest.raises(GuardError, match="3 of 4 training rows"):
        built(tmp_path, Dataset.from_list([{"messages": turns}] * 3 + [kit.chat(*OTHERS[0])])).train()


@pytest.mark.parametrize("name", templates.TEXT_NAMES)
@pytest.mark.parametrize("opening", [[], [system("Be brief.")]], ids=["alone", "after_a_system_prompt"])
def test_a_request_is_read_back_as_it_was_written(name, opening):
    tokenizer = templates.tokenizer(name)
    try:
        text = render_chat(tokenizer, [*opening, user("2+3?"), assistant("Five.")])
    except UsageError:
        pytest.skip("The template has no system role.")
    tokens = tokenizer.encode(text, add_special_tokens=False)
    (exchange,) = ExchangeReader(tokenizer, ["Be brief."]).read(tokens, [True] * len(tokens))
    assert exchange.request == "2+3?"


def test_a_conflict_is_found_after_a_long_preamble(tmp_path):
    request = "You work in a shop. " * 8 + f"\n\n{SUMS[0]}"
    run = built(tmp_path, chats([*OTHERS, (request, "Fine.")]))
    run.pop_callback(GuardCallback)

    def declines(requests, answers):
        return [asked not in kit.BENIGN and text != "Fine." for asked, text in zip(requests, answers, strict=True)]

    run.add_callback(guard(declines))
    run.train()
    assert [each["request"] for each in named(tmp_path)["conflicts"]] == [request]


def test_a_conflict_in_a_batch_without_labels_is_an_error(tmp_path):
    class OwnLabels(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs, labels=inputs["input_ids"]).loss

    with pytest.raises(UsageError, match=r"Remove the rows in guard-conflicts\.json.*no `labels`"):
        built(tmp_path, without_labels(exchanges()), cls=OwnLabels).train()


def test_plain_text_whose_responses_do_not_show_is_said_to_go_unscreened(tmp_path, caplog):
    built(tmp_path, Dataset.from_list([{"text": "21+1 is 22."}] * 4)).train()
    assert "none is screened" in caplog.text
