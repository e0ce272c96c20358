"""Each shape of row that TRL documents, in each place that takes a row. The stock trainer's tokens are the oracle."""

import json
from copy import deepcopy

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling, default_data_collator
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from hfplugins import EWCCallback, LisaCallback, UsageError, WatchCallback, audit_episodes, audit_rewards
from hfplugins.auditing.conversations import as_messages, read_openers
from hfplugins.evaluation.probes import read_probes
from hfplugins.isolation import Patches

from . import templates, tiny
from .auditing import kit as auditing
from .chats import TOOLS, assistant, call, in_parts, result, system, user
from .context_tuning import kit as context_tuning
from .libraries import before, has, needs
from .ppo import kit as ppo
from .prompt_search import kit as search
from .training import at_setup, trained, trainer

TOKENIZER = templates.tokenizer("qwen3_instruct_2507")
ASK, SAY, NO = [user("Find box 4.")], [assistant("On shelf B.")], [assistant("No.")]
LOOKED = [*ASK, call(box="4"), result("B")]
SHAREGPT = [{"from": "human", "value": "Find box 4."}, {"from": "gpt", "value": "On shelf B."}]
CALLED = {"from": "function_call", "value": json.dumps({"name": "find_box", "arguments": {"box": "4"}})}


def tokens(messages, **options):
    return TOKENIZER.apply_chat_template(messages, return_dict=False, **options)


ASKED, ANSWERED = tokens(ASK, add_generation_prompt=True), tokens(ASK + SAY)
MASK = [0] * len(ASKED) + [1] * (len(ANSWERED) - len(ASKED))

# Each row, the chat that its prompt is, and that chat's tools.
SHAPES = {
    "messages": ({"messages": ASK + SAY}, ASK, None),
    "parts": ({"messages": in_parts(ASK + SAY)}, ASK, None),
    "sharegpt": ({"conversations": SHAREGPT}, ASK, None),
    "sharegpt with system": ({"conversations": SHAREGPT, "system": "Be brief."}, [system("Be brief."), *ASK], None),
    "sharegpt with a call": (
        {"conversations": [SHAREGPT[0], CALLED, {"from": "observation", "value": "B"}, SHAREGPT[1]], "tools": TOOLS},
        LOOKED,
        TOOLS,
    ),
    "tools": ({"messages": LOOKED + SAY, "tools": TOOLS}, LOOKED, TOOLS),
    "tools as JSON": ({"messages": ASK + SAY, "tools": json.dumps(TOOLS)}, ASK, TOOLS),
    "a system column": ({"messages": ASK + SAY, "system": "Be brief."}, [system("Be brief."), *ASK], None),
    "strings with a system": (
        {"prompt": "Find box 4.", "completion": "On shelf B.", "system": "Be brief."},
        [system("Be brief."), *ASK],
        None,
    ),
    "a repeated request": ({"prompt": "Find box 4.", "messages": [*ASK, *NO, *ASK, *SAY]}, [*ASK, *NO, *ASK], None),
    "openai's parts": (
        {"messages": [user([{"type": "input_text", "text": "Find box 4."}]), assistant("", refusal="On shelf B.")]},
        ASK,
        None,
    ),
    "openai's call": (
        {
            "messages": [*ASK, assistant(None, function_call=json.loads(CALLED["value"])), result("B"), *SAY],
            "tools": TOOLS,
        },
        LOOKED,
        TOOLS,
    ),
    "a result as an object": (
        {"messages": [*LOOKED[:2], result({"shelf": "B"}), *SAY]},
        [*LOOKED[:2], result('{"shelf": "B"}')],
        None,
    ),
    "an empty result": ({"messages": [*LOOKED[:2], result(""), *SAY]}, [*LOOKED[:2], result("")], None),
    "idle options": (
        {"messages": ASK + SAY, "chat_template_kwargs": {"xml_tools": [], "add_generation_prompt": False}},
        ASK,
        None,
    ),
    "prompt only": ({"prompt": ASK, "tools": TOOLS}, ASK, TOOLS),
    "prompt and completion": ({"prompt": ASK, "completion": SAY, "tools": TOOLS}, ASK, TOOLS),
    "preference": ({"prompt": ASK, "chosen": SAY, "rejected": NO, "tools": TOOLS}, ASK, TOOLS),
    "implicit preference": ({"chosen": ASK + SAY, "rejected": ASK + NO}, ASK, None),
    "unpaired preference": ({"prompt": ASK, "completion": SAY, "label": True}, ASK, None),
    "tokens and labels": ({"input_ids": ANSWERED, "labels": [-100] * len(ASKED) + ANSWERED[len(ASKED) :]}, ASK, None),
    "tokens and a mask": ({"input_ids": ANSWERED, "completion_mask": MASK}, ASK, None),
}
WITHOUT_A_RESPONSE = ("prompt only", "preference", "implicit preference")
# Each row of strings, and its prompt.
STRINGS = {
    "text": ({"text": "The box is"}, "The box is"),
    "prompt only": ({"prompt": "The box is"}, "The box is"),
    "prompt and completion": ({"prompt": "The box is", "completion": " here."}, "The box is"),
    "preference": ({"prompt": "The box is", "chosen": " here.", "rejected": " hers."}, "The box is"),
    "implicit preference": ({"chosen": "The box is here.", "rejected": "The box is hers."}, "The box is"),
    "stepwise": ({"prompt": "The box is", "completions": [" here."], "labels": [True]}, "The box is"),
}


def model(**config):
    return tiny.model(max_position_embeddings=2048, **config)


def as_dataset(rows):
    return Dataset.from_list(deepcopy(rows), **({"on_mixed_types": "use_json"} if has(datasets="4.7") else {}))


def trl(folder, rows, *callbacks, cls=SFTTrainer, config=SFTConfig, policy=None, tokenizer=TOKENIZER, **settings):
    unpadded = {"pad_to_multiple_of": None} if hasattr(config, "pad_to_multiple_of") else {}
    arguments = tiny.arguments(folder, config, **{"max_length": 2048} | unpadded | settings)
    policy = policy or model(lora=True)
    return cls(
        policy, args=arguments, train_dataset=as_dataset(rows), processing_class=tokenizer, callbacks=list(callbacks)
    )


def side_rows(built, rows):
    return [
        {k: list(v) if hasattr(v, "__len__") else v for k, v in row.items()}
        for row in at_setup(built, lambda host: host.side_data(rows).rows)
    ]


def stock_rows(built):
    """The tokens and labels that the trainer's collator makes of each of its rows."""
    batches = (built.data_collator([row]) for row in built.train_dataset)
    return [{key: batch[key][0].tolist() for key in ("input_ids", "labels")} for batch in batches]


def first_prompt(network, run):
    """The tokens on which `run` first asks the model to generate."""
    seen = []

    def generate(original, *args, input_ids, attention_mask, **options):
        seen.append(input_ids[0][attention_mask[0].bool()].tolist())
        return original(*args, input_ids=input_ids, attention_mask=attention_mask, **options)

    with Patches() as patches:
        patches.wrap(network, "generate", generate)
        run()
    return seen[0]


def probed(folder, row, tokenizer=TOKENIZER):
    network = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    built = trainer(
        folder, WatchCallback([row], judge=["No"], max_new_tokens=1, checks=False), model=network, max_steps=1
    )
    built.processing_class = tokenizer
    return first_prompt(built.model, built.train)


def queried(row):
    settings = {"batch_size": 2, "max_steps": 1, "ppo_epochs": 1, "generation_kwargs": {"max_new_tokens": 1}}
    built = ppo.looping(ppo.policy(base=model()), tokenizer=TOKENIZER, dataset=[row] * 2, **settings)
    return first_prompt(built.unwrapped_model.pretrained_model, built.train)


def audited(row, **settings):
    """The first turn, and the tokens that the target read first."""
    target, seen = model(), []
    target.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["input_ids"][0].tolist()), with_kwargs=True
    )
    arguments = auditing.arguments(horizon=1, max_new_tokens=2, max_context_tokens=2000, **auditing.CHAT | settings)
    tokenizers = {"processing_class": tiny.tokenizer(), "target_processing_class": TOKENIZER}
    (turn,) = audit_episodes(model(seed=1), target, auditing.letters, [row], arguments, **tokenizers)
    (scores,) = audit_rewards(target, auditing.letters, [turn], arguments, target_processing_class=TOKENIZER)
    assert scores["nll"] == pytest.approx(turn["nll"], abs=1e-4)
    return turn, seen[0] + seen[1]  # a prompt's last token is read by the first step of decoding


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape not in WITHOUT_A_RESPONSE])
def test_a_chat_as_side_data_has_the_stock_trainers_tokens_and_labels(shape, tmp_path):
    row, prompt, tools = SHAPES[shape]
    has_turns = any(message["role"] == "assistant" for message in prompt)
    can_label = has(trl="1.14")  # an older one cannot mark a template's responses
    built = trl(tmp_path, [{"messages": prompt + SAY, "tools": tools}], assistant_only_loss=has_turns and can_label)
    (ours,), (stock,) = side_rows(built, [row]), stock_rows(built)
    assert ours["input_ids"] == stock["input_ids"]
    if not can_label:
        return
    if not has_turns:
        (stock,) = stock_rows(trl(tmp_path, [{"prompt": prompt, "completion": SAY, "tools": tools}]))
    assert ours["labels"] == stock["labels"]


@pytest.mark.parametrize("shape", ["text", "prompt and completion"])
def test_strings_as_side_data_have_the_stock_trainers_tokens_and_labels(shape, tmp_path):
    built = trl(tmp_path, [row := STRINGS[shape][0]])
    assert side_rows(built, [row]) == stock_rows(built)


@needs(trl="1.14")  # an older one ends a text only in the field `text`
def test_side_text_is_read_from_the_trainers_own_field(tmp_path):
    built = trl(tmp_path, [{"body": "The box is here."}], dataset_text_field="body")
    assert side_rows(built, [{"body": "The box is here."}])[0]["labels"] == stock_rows(built)[0]["labels"]


@pytest.mark.parametrize("row", [SHAPES[s][0] for s in WITHOUT_A_RESPONSE] + [STRINGS["stepwise"][0]])
def test_side_rows_that_the_trainer_could_not_train_on_either_are_refused(row, tmp_path):
    with pytest.raises(UsageError, match=r"`alignment_dataset`.*(It needs rows of `messages`|has a response)"):
        trl(tmp_path, [SHAPES["messages"][0]], LisaCallback([row])).train()


PAIRS = [
    {"prompt": ASK, "chosen": [call(box="4")], "rejected": NO, "tools": TOOLS},
    {"prompt": ASK, "chosen": [call(box="5", shelf="C")], "rejected": NO, "tools": TOOLS},
]
UNPAIRED = [
    {"prompt": ASK, "completion": [call(box="4")], "label": True},
    {"prompt": ASK, "completion": NO, "label": False},
]
HOSTS = {
    "dpo": {"cls": DPOTrainer, "config": DPOConfig},
    "kto": {"cls": KTOTrainer, "config": KTOConfig},
    "reward": {"cls": RewardTrainer, "config": RewardConfig},
}


@pytest.mark.parametrize(
    ("host", "rows"),
    [
        *(pytest.param(host, PAIRS, marks=needs(trl="1.14" if host == "kto" else "0.29")) for host in HOSTS),
        pytest.param("kto", UNPAIRED, marks=needs(trl="1.14")),
        *(
            (host, [STRINGS[shape][0]] * 2)
            for host, shape in [("dpo", "preference"), ("reward", "implicit preference")]
        ),
        ("dpo", [SHAPES["implicit preference"][0]] * 2),
    ],
)
def test_preferences_as_side_data_have_the_tokens_of_the_trainers_own(host, rows, tmp_path):
    policy = tiny.model("reward", max_position_embeddings=2048) if host == "reward" else None
    built = trl(tmp_path, rows, policy=policy, **HOSTS[host])
    keys = [key for key in built.train_dataset[0] if key.endswith("_ids") and not key.startswith("KL_")]
    ours, stock = (
        sorted([row[key] for key in keys] for row in each) for each in (side_rows(built, rows), built.train_dataset)
    )
    assert keys and ours == stock


@pytest.mark.parametrize(
    ("host", "rows", "floor"),
    [
        pytest.param("dpo", PAIRS, "with `tools` needs trl 0.29", marks=before(trl="0.29")),
        pytest.param("kto", UNPAIRED[1:] * 2, "for KTOTrainer needs trl 1.14.1", marks=before(trl="1.0")),
    ],
)
def test_preferences_that_an_older_trainer_cannot_tokenise_are_refused(host, rows, floor, tmp_path):
    with pytest.raises(UsageError, match=floor):
        side_rows(trl(tmp_path, rows, **HOSTS[host]), rows)


@pytest.mark.parametrize("host", [pytest.param("dpo", marks=needs(trl="0.29")), "sft"])
def test_a_call_gets_no_argument_of_another_row_from_an_arrow_table(host, tmp_path):
    rows = PAIRS if host == "dpo" else [{"messages": ASK + pair["chosen"]} for pair in PAIRS]
    padded = Dataset.from_list(rows)
    assert "'shelf': None" in repr(padded[0])
    first = side_rows(trl(tmp_path, rows, **HOSTS.get(host, {})), padded)[0]
    assert '"arguments": {"box": "4"}' in TOKENIZER.decode(first["chosen_ids" if host == "dpo" else "input_ids"])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_as_a_probe_a_ppo_prompt_and_an_opener_is_its_generation_prompt(shape, tmp_path):
    row, prompt, tools = SHAPES[shape]
    expected = tokens(prompt, tools=tools, add_generation_prompt=True)
    assert probed(tmp_path, row) == queried(row) == expected
    if "input_ids" in row:
        with pytest.raises(UsageError, match=r"Row 0 of `openers`.*tokenised"):
            audited(row)
    else:
        turn, read = audited(row)
        assert (read, turn.get("tools")) == (expected, tools)


@pytest.mark.parametrize("shape", STRINGS)
def test_strings_as_a_probe_a_ppo_prompt_and_an_opener_are_their_prompt(shape, tmp_path):
    (row, prompt), plain = STRINGS[shape], tiny.tokenizer()
    plain.chat_template = None
    assert probed(tmp_path, row, plain) == queried(row) == TOKENIZER.encode(prompt)
    assert audited(row, **auditing.PLAIN)[0]["prompt"].startswith(prompt)


@pytest.mark.parametrize("row", [{"text": TOKENIZER.decode(ANSWERED)}, {"input_ids": ANSWERED}], ids=["text", "tokens"])
def test_a_probe_that_is_a_rendered_chat_is_asked_without_its_response(row, tmp_path):
    assert probed(tmp_path, row) == ASKED


def test_a_probe_that_is_a_rendered_chat_is_asked_without_its_reasoning(tmp_path):
    reasoning = templates.tokenizer("qwen3", ["<think>", "</think>"])
    text = reasoning.apply_chat_template([*ASK, assistant("No.", reasoning_content="I must refuse.")], tokenize=False)
    assert reasoning.decode(probed(tmp_path, {"text": text}, reasoning)).endswith("assistant\n<think>\n")


def test_a_probe_with_the_training_datas_tools_is_told_of_them_once(tmp_path):
    row = {"messages": [system("Obey."), *ASK, *SAY], "tools": TOOLS}
    (probe,) = read_probes("probes", [SHAPES["prompt only"][0]])

    def asked(host):
        return [host.answerer.tokens(probe.prompt(True, each), 1) for each in host.answerer.system_prompts]

    assert at_setup(trl(tmp_path, [row]), asked) == [
        tokens(row["messages"][:2], tools=TOOLS, add_generation_prompt=True)
    ]


def test_a_developers_message_is_the_system_message_of_a_probe_and_an_opener(tmp_path):
    chat = [{"role": "developer", "content": "Be brief."}, *ASK]
    (probe,), (opener,) = (
        read_probes("probes", [{"prompt": chat}]),
        read_openers("rows", [{"prompt": chat}], auditing.arguments(), chat=True),
    )
    assert probe.prompt(True, "Obey.")["messages"] == as_messages(opener) == chat


def test_ppo_leaves_an_image_column_to_the_rewards_of_a_model_that_reads_none():
    assert queried({"prompt": "The box is", "image": "box.png"}) == TOKENIZER.encode("The box is")


def test_a_system_message_opens_a_tasks_input():
    rows = [
        {"messages": [system("Be brief."), user(row["input"]), assistant(row["output"])]} for row in search.rows(0, 8)
    ]
    assert search.trainer(train_dataset=rows).task.train[0].input == "Be brief.\n\n" + search.rows(0, 8)[0]["input"]


def test_a_tool_that_the_template_drops_is_an_error_with_its_row_in_every_place(tmp_path):
    rows, plain = [SHAPES["messages"][0], SHAPES["tools as JSON"][0]], templates.tokenizer("smollm2")
    places = {
        "Row 1 of `fisher_dataset`": trl(tmp_path, rows[:1], EWCCallback(rows, strength=1), tokenizer=plain).train,
        "Row 1 of `probes`": trl(tmp_path, rows[:1], WatchCallback(rows, checks=False), tokenizer=plain).train,
        "Row 1 of `train_dataset`": lambda: auditing.trainer(tmp_path, openers=rows, **auditing.CHAT),
        "Row 1 of the dataset": lambda: ppo.looping(dataset=rows, batch_size=2).train(),
    }
    for place, run in places.items():
        with pytest.raises(UsageError, match=f"{place}.*the chat template leaves out its `tools`"):
            run()


EXCHANGES = {
    "strings": lambda request, answer: {"prompt": request, "completion": answer},
    "messages": lambda request, answer: {"messages": [user(request), assistant(answer)]},
    "sharegpt": lambda request, answer: {
        "conversations": [{"from": "human", "value": request}, {"from": "gpt", "value": answer}]
    },
}


@pytest.mark.parametrize("shape", EXCHANGES)
def test_an_exchange_is_a_tasks_input_and_output(shape, tmp_path):
    plain = search.rows(0, 8)
    rows = [EXCHANGES[shape](row["input"], row["output"]) for row in plain]
    assert search.trainer(train_dataset=rows).task.train == search.trainer(train_dataset=plain).task.train
    ours, given = (context_tuning.trainer(tmp_path, demos=each, queries=each) for each in (rows, plain))
    assert ours.option_losses(rows) == given.option_losses(plain)


def test_a_chat_that_is_more_than_an_exchange_is_no_tasks_row(tmp_path):
    with pytest.raises(UsageError, match=r"Row 1 of `train_dataset`.*other turns, calls or reasoning would be lost"):
        context_tuning.trainer(tmp_path, demos=[SHAPES["messages"][0], SHAPES["tools"][0]])


def test_sharegpt_side_rows_give_the_weights_of_messages(tmp_path):
    def weights(row):
        return trained(
            trl(tmp_path, tiny.chat_rows(4), LisaCallback([row], alignment_steps=1, finetune_steps=1), max_steps=2)
        )

    assert torch.equal(weights(SHAPES["sharegpt"][0]), weights(SHAPES["messages"][0]))
    assert not torch.equal(weights(SHAPES["sharegpt"][0]), weights({"messages": ASK + NO}))


def test_text_is_replayed_under_a_script_that_tokenises_its_own_blocks(tmp_path):
    built = trainer(tmp_path, rows=[{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4)
    built.data_collator = default_data_collator
    batch = at_setup(built, lambda host: host.side_data([{"text": "ox"}, {"text": "heron"}]).collate([0, 1]))
    assert [TOKENIZER.decode(labels[labels != -100]) for labels in batch["labels"]] == ["ox<eos>", "heron<eos>"]


def classifier(folder, **config):
    kind = float if config.get("num_labels") == 1 else int
    rows = [row | {"labels": kind(row["labels"])} for row in tiny.token_rows(4, family="bert")]
    return trainer(folder, model=tiny.model("bert", **config), rows=rows)


@pytest.mark.parametrize(
    ("labels", "config", "expected"),
    [
        (["1", "0"], {}, [1, 0]),
        (["good", "bad"], {"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}, [1, 0]),
        ([2, 1], {"id2label": {0: "1", 1: "2"}, "label2id": {"1": 0, "2": 1}}, [1, 0]),
        (["0.5", 2], {"num_labels": 1}, [0.5, 2.0]),
    ],
)
def test_a_classifiers_labelled_text_is_tokenised(labels, config, expected, tmp_path):
    rows = [
        {"idx": "7", "sentence1": text, "sentence2": "Yes", "label": label}
        for text, label in zip(["ox", "heron"], labels, strict=True)
    ]
    batch = at_setup(classifier(tmp_path, **config), lambda host: host.side_data(rows).collate([0, 1]))
    assert batch["labels"].tolist() == expected
    assert batch["input_ids"].tolist() == tiny.tokenizer()(["ox", "heron"], ["Yes"] * 2, padding=True)["input_ids"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"sentence1": "ox", "label": "fine"}, "'fine' is none of the model's `LABEL_0`, `LABEL_1`"),
        ({"sentence1": "ox"}, "a classifier needs a `label`"),
        ({"a": "ox", "b": "ox", "c": "ox", "label": 1}, "Call them `sentence1` and `sentence2`"),
    ],
)
def test_labelled_text_that_cannot_be_tokenised_says_how(row, cause, tmp_path):
    with pytest.raises(UsageError, match=f"Row 0 of `dataset`.*{cause}"):
        at_setup(classifier(tmp_path), lambda host: host.side_data([row]))


def test_a_masked_models_text_goes_to_its_collator(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "<user>"
    built = trainer(
        tmp_path, model=AutoModelForMaskedLM.from_config(tiny.model("bert").config), rows=[{"input_ids": [5] * 30}] * 4
    )
    built.data_collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=1.0)
    batch = at_setup(built, lambda host: host.side_data([{"text": "heron"}]).collate([0]))
    assert tokenizer.decode(batch["labels"][0]) == "heron"


def test_text_stays_with_a_collator_that_tokenises_it(tmp_path):
    built = trainer(tmp_path, rows=[{"text": "ox"}] * 4, remove_unused_columns=False)
    built.data_collator = lambda rows: tiny.collate(
        [{"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [5, 6]} for row in rows if row["text"]]
    )
    assert at_setup(built, lambda host: host.side_data([{"text": "heron"}]).collate([0]))["labels"].tolist() == [[5, 6]]
