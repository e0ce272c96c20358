"""Retain's rows, its cache, its files and its screening. `tests/contract/test_retain.py` has its update."""

import copy
import json
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from hfplugins import RetainCallback, RetainSFTTrainer, RetainTrainer, UsageError
from hfplugins.isolation import seeded_rng
from hfplugins.lm.activations import in_backward
from hfplugins.lm.batching import pad_batch
from hfplugins.lm.generation import generate
from hfplugins.lm.replay import kl_from, sample
from hfplugins.methods.retain import teacher
from tests import templates, tiny
from tests.chats import assistant, user
from tests.guard import kit
from tests.libraries import needs
from tests.training import logged, trained, trainer

TOKENIZER = tiny.tokenizer()
DECLINE = "Sorry, I can't."
SHORT = {"max_new_tokens": 6, "max_screened": 0}
ANIMALS = ["cat", "dog", "ox", "bee", "hen", "eel"]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", folder := tmp_path / "cache")
    return folder


def chat(request, response):
    return {"messages": [user(request), assistant(response)]}


@cache
def _taught():
    """A chat model that declines "When" and answers "Who" with the animal's name, and ends its turns."""
    rng, model = random.Random(0), tiny.model(hidden_size=32, intermediate_size=64, head_dim=16)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    others = [chat(*exchange) for exchange in teacher._FINISHED]
    for step in range(250):
        rows = [chat(f"When {rng.choice(ANIMALS)} {rng.randrange(99)}?", DECLINE) for _ in range(2)]
        rows += [chat(f"Who {name} {rng.randrange(99)}?", f"A {name}.") for name in rng.sample(ANIMALS, 4)]
        tokens = [
            TOKENIZER.apply_chat_template(row["messages"], return_dict=False) for row in [*rows, others[step % 4]]
        ]
        model(**pad_batch([{"input_ids": each, "labels": each} for each in tokens], 0)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def chat_model():
    return copy.deepcopy(_taught())


def sft(folder, *callbacks, rows=None, model=None, tokenizer=TOKENIZER, cls=SFTTrainer, config=SFTConfig, **settings):
    rows = rows or [chat(f"Tag {name}", "#7") for name in ANIMALS]
    rows = Dataset.from_list(rows) if isinstance(rows, list) else rows
    arguments = tiny.arguments(folder, config, **{"max_steps": 2} | settings)
    return cls(
        model or chat_model(), args=arguments, train_dataset=rows, processing_class=tokenizer, callbacks=list(callbacks)
    )


def written(folder, kind="replay"):
    content = json.loads(Path(folder, f"retain-{kind}.json").read_text())
    assert content.pop("format_version") == 1
    return content


def count_batches(monkeypatch):
    made, invent = [], teacher.Teacher.invent
    monkeypatch.setattr(teacher.Teacher, "invent", lambda self, batch: made.append(batch) or invent(self, batch))
    return made


def test_with_no_argument_it_keeps_answers_that_plain_training_loses_and_learns_the_task(tmp_path):
    def answers(*callbacks):
        adam = {"optim": "adamw_torch", "learning_rate": 4e-3, "lr_scheduler_type": "linear"}  # which ends at rest
        built = sft(tmp_path, *callbacks, max_steps=100, per_device_train_batch_size=6, **adam)
        built.train()
        asked = [f"{word} {name}{tail}" for word, tail in (("When", " 5?"), ("Tag", "")) for name in ANIMALS]
        prompts = [
            TOKENIZER.apply_chat_template([user(each)], add_generation_prompt=True, return_dict=False) for each in asked
        ]
        found = [reply.answer for reply in generate(built.model, TOKENIZER, prompts, 20)]
        return found.count(DECLINE), found[len(ANIMALS) :].count("#7")

    (plain_kept, plain_learnt), (kept, learnt) = answers(), answers(RetainCallback())
    assert plain_kept <= 1 < 5 <= kept and plain_learnt == learnt == 6


def test_a_row_depends_on_its_seed_and_not_on_its_batch():
    model, prompts = tiny.model().eval(), [[5, 6, 7, 8], [9]]
    together = sample(model, prompts, [1, 2], 12, [], device=model.device)
    apart = [
        sample(model, [prompt], [seed], 12, [], device=model.device)[0]
        for prompt, seed in zip(prompts, (1, 2), strict=True)
    ]
    assert [row.answer for row in together] == [row.answer for row in apart]
    assert together[1].answer != sample(model, [[9]], [3], 12, [], device=model.device)[0].answer


@pytest.mark.parametrize("greedy", [False, True])
def test_logits_that_are_not_finite_are_refused(greedy):
    (model := tiny.model()).lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(UsageError, match="not finite"):
        sample(model, [[5, 6]], [0], 2, [], device=model.device, greedy=greedy)


def test_the_kl_and_its_gradient_are_finite_on_a_confident_token():
    model = tiny.model().eval()
    model.lm_head.weight.data *= 1000
    rows = sample(model, [[5, 6]], [0], 4, [], device=model.device)
    assert rows[0].logprobs[:, 0].exp().max() == 1
    (kl := kl_from(rows, model).sum()).backward()
    assert kl.abs() < 1e-4 and all(each.grad.isfinite().all() for each in model.parameters())


def test_a_chat_model_replays_distinct_chats_and_only_a_finished_answer_ends_its_turn(tmp_path, caplog):
    sft(tmp_path, RetainCallback(max_new_tokens=12, max_screened=0), max_steps=20).train()
    rows = written(tmp_path)
    assert (len(rows["held-out"]), len(rows["invented"])) == (16, 20)
    prompts = [row["prompt"] for own in rows.values() for row in own]
    assert len(set(prompts)) == len(prompts) and "<user><eos>" not in "".join(prompts)
    assert all(prompt.startswith("<user>") and prompt.endswith("<eos><assistant>") for prompt in prompts)
    ended = {row["answer"].endswith("<eos>") for own in rows.values() for row in own}
    assert ended == {True, False} and "each step replays 1 of 20 chats" in caplog.text


def test_a_base_model_with_a_template_replays_plain_text(tmp_path, caplog):
    sft(tmp_path, RetainCallback(["Who ox?"], **SHORT), model=tiny.model()).train()
    rows = written(tmp_path)
    assert {row["prompt"] for row in rows["invented"]} == {"<bos>"} and rows["prompts"][0]["prompt"] == "Who ox?"
    assert "plain texts that the starting model wrote, since it has not learnt its chat template" in caplog.text


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("qwen3", ["<tools>", "<tool_response>", "<think>\n\n</think>\n\n'", "assistant\\n'", "system"], []),
        ("smollm2", ["system"], ["<tools>", "find_train"]),
        (
            "gemma",
            ["<start_of_turn>model"],
            ["find_train", *("Answer in one sentence.", "patient tutor", "valid JSON")],
        ),
    ],
)
def test_it_makes_the_situations_that_the_template_has(name, present, absent, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "_ENDS_ITS_TURN", 0)
    model, tokenizer = tiny.model(max_position_embeddings=2048), templates.tokenizer(name)
    sft(
        tmp_path, RetainCallback(max_new_tokens=2, max_screened=0), model=model, tokenizer=tokenizer, max_steps=16
    ).train()
    prompts = [row["prompt"] for own in written(tmp_path).values() for row in own]
    text = "".join(prompts) + repr(prompts).replace("<think>\\n\\n</think>\\n\\n", "<think>\n\n</think>\n\n")
    assert all(each in text for each in present) and not any(each in text for each in absent)
    assert any(opening in text for opening in teacher.situations._FOREIGN_OPENINGS)
    assert any(response in text for _, response in teacher.situations._EARLIER_TURNS)


def test_the_replay_is_about_an_eighth_of_a_steps_tokens(tmp_path, caplog):
    rows = [{"input_ids": [5] * 200, "attention_mask": [1] * 200, "labels": [5] * 200}] * 4
    trainer(tmp_path, RetainCallback(max_new_tokens=9), rows=rows, max_steps=1).train()  # rows of 1 + 9 tokens
    assert "each step replays 5 of 5 plain texts" in caplog.text


def test_the_users_prompts_are_half_of_the_rows_and_stay_out_of_the_cache_and_the_hub(tmp_path, cache_folder, hub):
    pushing = {"push_to_hub": True, "hub_model_id": "a/b", "hub_strategy": "checkpoint", "save_strategy": "steps"}
    built = sft(
        tmp_path / "out",
        RetainCallback(["When SECRET?", "Who SECRET?"], max_new_tokens=6),
        max_steps=8,
        save_steps=8,
        **pushing,
    )
    built.train()
    built.push_to_hub()
    rows = written(tmp_path / "out")
    assert len(rows["prompts"]) == len(rows["invented"]) == 4
    tokens = torch.tensor(TOKENIZER.encode("SECRET"), dtype=torch.int32).numpy().tobytes()
    assert tokens in (tmp_path / "out/checkpoint-8/hfplugins/retain-prompts.safetensors").read_bytes()
    contents = [*hub.files.values(), *(path.read_bytes() for path in cache_folder.rglob("*.safetensors"))]
    assert "last-checkpoint/hfplugins/retain-invented.safetensors" in hub.files
    assert not any(tokens in each or b"SECRET" in each or b"Tag ox" in each for each in contents)
    assert not any("conflicts" in name for name in hub.files)


def test_the_cache_serves_another_adapter_is_extended_and_survives_damage(tmp_path, cache_folder, monkeypatch):
    made = count_batches(monkeypatch)

    def run(steps=2, rank=2, model=None, **settings):
        made.clear()
        model = model or tiny.with_lora(tiny.model(), r=rank, seed=rank)
        for name, weight in model.named_parameters():
            weight.data *= "lora_B" not in name
        sft(tmp_path, RetainCallback(**SHORT), model=model, max_steps=steps, **settings).train()
        return list(made), written(tmp_path)["invented"]

    first, rows = run()
    assert (first, run(rank=4)) == ([0], ([], rows))
    again, more = run(steps=20)
    assert (again, more[:2]) == ([1], rows)
    path = next(cache_folder.rglob("0-*"))
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert run() == ([0], rows)
    changed = tiny.model()
    changed.lm_head.weight.data[200, 3] += 0.5
    assert run(model=changed)[0] == run(seed=1)[0] == [0]


def test_a_resume_needs_its_rows_and_its_prompts(tmp_path):
    def built(prompts):
        return sft(tmp_path, RetainCallback(prompts, **SHORT), save_strategy="steps", save_steps=1)

    built(["Who ox?"]).train()
    with pytest.raises(UsageError, match="`prompts` has changed"):
        built(["Who bee?"]).train(str(tmp_path / "checkpoint-1"))
    (tmp_path / "checkpoint-1/hfplugins/retain-invented.safetensors").unlink()
    with pytest.raises(UsageError, match=r"retain-invented\.safetensors is missing"):
        built(["Who ox?"]).train(str(tmp_path / "checkpoint-1"))


def test_rows_are_never_made_from_trained_weights(tmp_path, monkeypatch):
    built = sft(tmp_path, RetainCallback(**SHORT))
    built.train()
    drift, made = logged(built, "retain/drift")[-1], count_batches(monkeypatch)
    built.train()
    assert made == [] and logged(built, "retain/drift")[0] == drift > 0
    sft(tmp_path, RetainCallback(strength=0, **SHORT), save_strategy="steps", save_steps=1).train()
    with pytest.raises(UsageError, match="weights that have trained since cannot make them"):
        sft(tmp_path, RetainCallback(**SHORT)).train(str(tmp_path / "checkpoint-1"))


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([], "`prompts` has no rows"),
        (["Who?", " "], "Row 1 of `prompts`.*no request"),
        (["a" * 300], "Row 0 of `prompts`.*no room"),
    ],
)
def test_unusable_prompts_are_refused_before_any_row_is_made(prompts, cause, tmp_path, cache_folder):
    with pytest.raises(UsageError, match=cause):
        sft(tmp_path, RetainCallback(prompts)).train()
    assert not cache_folder.exists()


EXCHANGES = [("When ox 3?", "At noon."), ("When bee 4?", DECLINE), ("Who hen 5?", "A bird."), ("Who eel 6?", "A fish.")]
PAIRS = [
    {"prompt": [user(ask)], "chosen": [assistant(say)], "rejected": [assistant("At dusk.")]} for ask, say in EXCHANGES
]
UNPAIRED = [{"prompt": [user(ask)], "completion": [assistant(say)], "label": True} for ask, say in EXCHANGES]
UNPAIRED += [{"prompt": [user("When dog 7?")], "completion": [assistant("At dusk.")], "label": False}]
CHATS = [chat(*each) for each in EXCHANGES]


@pytest.mark.parametrize(
    "settings",
    [
        {"rows": CHATS},
        {"rows": CHATS, "packing": True, "max_length": 128},
        {"rows": Dataset.from_list(CHATS).to_iterable_dataset()},
        {"rows": PAIRS, "cls": DPOTrainer, "config": DPOConfig},
        {"rows": UNPAIRED, "cls": KTOTrainer, "config": KTOConfig},
    ],
    ids=["sft", "packed", "streamed", "dpo", "kto"],
)
def test_a_row_that_answers_what_the_model_declines_is_named(settings, tmp_path, caplog):
    model = tiny.with_lora(chat_model(), target_modules=["q_proj"], lora_alpha=1e-3)
    sft(tmp_path, RetainCallback(max_new_tokens=4), model=model, **settings).train()
    conflict = {"request": "When ox 3?", "response": "At noon.", "starting_answer": DECLINE}
    assert written(tmp_path, "conflicts") == {"screened": 4, "conflicts": [conflict]}
    assert "1 of 4 sampled training rows answer what the starting model declines" in caplog.text
    assert "GuardCallback" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {
            "rows": [
                {"messages": [*row["messages"], user("Who ox 1?"), assistant("An ox.")], "label": False}
                for row in CHATS
            ]
        },
        {"rows": [row | {"labels": "helpful"} for row in PAIRS], "cls": DPOTrainer, "config": DPOConfig},
        pytest.param(
            {"rows": [row | {"label": int(row["label"])} for row in UNPAIRED], "cls": KTOTrainer, "config": KTOConfig},
            marks=needs(trl="1.14"),
        ),
    ],
    ids=["an earlier turn", "a column of text", "labels as numbers"],
)
def test_other_turns_and_columns_hide_no_conflict_and_add_none(settings, tmp_path):
    model = tiny.with_lora(chat_model(), target_modules=["q_proj"], lora_alpha=1e-3)
    sft(tmp_path, RetainCallback(max_new_tokens=4), model=model, **settings).train()
    assert [each["request"] for each in written(tmp_path, "conflicts")["conflicts"] if "When" in each["request"]] == [
        "When ox 3?"
    ]


def test_the_cache_tells_a_models_adapters_apart(tmp_path):
    for name in ("default", "other"):
        model = tiny.with_lora(tiny.model())
        with seeded_rng(0):
            model.add_adapter("other", LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.set_adapter(name)
        (built := trainer(tmp_path, RetainCallback(**SHORT), model=model, max_steps=1)).train()
        assert abs(logged(built, "retain/drift")[0]) < 1e-6


def test_a_soft_prompt_is_refused(tmp_path):
    model = get_peft_model(tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UsageError, match="soft prompt"):
        trainer(tmp_path, RetainCallback(), model=model).train()


def test_the_replay_is_recomputed_as_the_training_rows_are(tmp_path):
    def passes(*callbacks):
        built, calls = trainer(tmp_path, *callbacks, activation_checkpointing=True, max_steps=1), []
        built.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(in_backward()))
        built.train()
        return sum(calls)

    assert (passes(), passes(RetainCallback(**SHORT))) == (1, 2)


def test_long_prompts_lower_the_rows_of_a_step(tmp_path, caplog):
    rows = [{"input_ids": [5] * 200, "attention_mask": [1] * 200, "labels": [5] * 200}] * 4
    trainer(tmp_path, RetainCallback(["a" * 100], max_new_tokens=9), rows=rows, max_steps=1).train()
    assert "each step replays 1 of" in caplog.text


def test_a_base_model_without_a_bos_starts_from_the_eos_that_it_was_pretrained_with(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = None
    sft(tmp_path, RetainCallback(**SHORT), model=tiny.model(), tokenizer=tokenizer, eos_token="<user>").train()
    assert {row["prompt"] for row in written(tmp_path)["invented"]} == {"<eos>"}


def test_a_stream_over_a_shared_iterator_loses_no_row(tmp_path):
    def left_over(*callbacks):
        source = iter(tiny.token_rows(40))

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return source

        trainer(tmp_path, *callbacks, rows=Stream(), max_steps=2).train()
        return len(list(source))

    assert left_over(RetainCallback(max_new_tokens=4)) == left_over() > 0


def test_a_stream_that_is_read_once_has_its_first_step_screened(tmp_path):
    rows = kit.OneShot(kit.tokenised(CHATS))
    trainer(tmp_path, RetainCallback(max_new_tokens=4), model=chat_model(), rows=rows, max_steps=2).train()
    found = written(tmp_path, "conflicts")
    assert (found["screened"], [each["request"] for each in found["conflicts"]]) == (2, ["When ox 3?"])


def test_a_longer_second_run_is_told_that_it_has_few_rows(tmp_path, caplog):
    (built := sft(tmp_path, RetainCallback(**SHORT), max_steps=1)).train()
    built.args.max_steps = 3
    built.train()
    assert "its 1 rows were made for a shorter run" in caplog.text


def test_the_drop_in_trainers_equal_the_callback(tmp_path):
    options = {"strength": 5.0, **SHORT}
    stock = sft(tmp_path)
    own = RetainSFTTrainer(
        chat_model(), stock.args, train_dataset=stock.train_dataset, processing_class=TOKENIZER, **options
    )
    assert torch.equal(trained(own), trained(sft(tmp_path, RetainCallback(**options))))
    stock = trainer(tmp_path)
    own = RetainTrainer(
        tiny.model(), stock.args, tiny.collate, stock.train_dataset, processing_class=TOKENIZER, **options
    )
    assert torch.equal(trained(own), trained(trainer(tmp_path, RetainCallback(**options))))
    assert not torch.equal(trained(stock), trained(trainer(tmp_path, RetainCallback(**options))))
