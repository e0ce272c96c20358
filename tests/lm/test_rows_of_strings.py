"""Side rows and probes that are strings take the form of the training data, however that reaches the trainer."""

import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hfplugins import BoosterCallback, EWCCallback, GuardCallback, LisaCallback, UsageError, WatchCallback
from hfplugins.cli.run import run
from hfplugins.evaluation.probes import everyday_questions, read_probes
from tests import templates, tiny
from tests.cli.project import weights as saved_weights
from tests.cli.project import write_rows
from tests.guard import kit
from tests.training import at_setup, logged, sft_trainer, trained, trainer

PAIRS = [("When will parcel 12 come?", "No date."), ("Is 7 here by Friday?", "I cannot say.")]
STRINGS = [{"prompt": request, "completion": response} for request, response in PAIRS]
MESSAGES = [kit.chat(*pair) for pair in PAIRS]
CHATS = tiny.chat_rows(8)
PLUGINS = {
    "lisa": lambda rows: LisaCallback(rows, alignment_steps=1, finetune_steps=1),
    "ewc": lambda rows: EWCCallback(rows, strength=50),
    "booster": BoosterCallback,
}


def rendered(row, tokenizer=None):
    return (tokenizer or tiny.tokenizer()).apply_chat_template(row["messages"], tokenize=False)


def turns(row, *keys):
    return {key: [{"role": "user" if key == "prompt" else "assistant", "content": row[key]}] for key in keys}


def sft(folder, plugin, rows, formatting_func=None, tokenizer=None, **arguments):
    args = tiny.arguments(folder, SFTConfig, **{"max_steps": 2} | arguments)
    options = {"processing_class": tokenizer or tiny.tokenizer(), "formatting_func": formatting_func}
    return SFTTrainer(tiny.model(), args, train_dataset=rows, callbacks=[plugin] if plugin else [], **options)


def dpo(folder, plugin):
    rows = Dataset.from_list([turns(row, *row) for row in tiny.preference_rows(8)])
    options = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "callbacks": [plugin]}
    return DPOTrainer(tiny.model(lora=True), args=tiny.arguments(folder, DPOConfig, max_steps=2), **options)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


HOSTS = {
    "messages": lambda folder, plugin: sft(folder, plugin, Dataset.from_list(CHATS)),
    "turns": lambda folder, plugin: sft(folder, plugin, Dataset.from_list([turns(r, *r) for r in tiny.text_rows(8)])),
    "packed": lambda folder, plugin: sft(folder, plugin, Dataset.from_list(CHATS), packing=True, max_length=64),
    "streamed": lambda folder, plugin: sft(folder, plugin, Dataset.from_list(CHATS).to_iterable_dataset()),
    "formatted": lambda folder, plugin: sft(
        folder,
        plugin,
        Dataset.from_list([{"q": "Hi", "a": "Yes."}] * 4),
        lambda row: rendered(kit.chat(row["q"], row["a"])),
    ),
    "tokenised": lambda folder, plugin: trainer(folder, plugin, rows=kit.tokenised(CHATS), max_steps=2),
    "torch stream": lambda folder, plugin: trainer(folder, plugin, rows=Stream(kit.tokenised(CHATS)), max_steps=2),
    "chats last": lambda folder, plugin: trainer(
        folder, plugin, rows=tiny.token_rows(1500) + kit.tokenised(CHATS * 4), max_steps=2
    ),
    "dpo": dpo,
}


@pytest.mark.parametrize(("host", "plugin"), [*((h, "lisa") for h in HOSTS), ("packed", "ewc"), ("dpo", "booster")])
def test_beside_chats_strings_give_the_weights_that_messages_give(tmp_path, host, plugin):
    strings, messages = (trained(HOSTS[host](tmp_path, PLUGINS[plugin](rows))) for rows in (STRINGS, MESSAGES))
    assert torch.equal(strings, messages)


def test_beside_chats_preference_pairs_of_strings_give_the_weights_that_messages_give(tmp_path):
    pairs = tiny.preference_rows(4, seed=1)
    strings, messages = (trained(dpo(tmp_path, PLUGINS["lisa"](r))) for r in (pairs, [turns(p, *p) for p in pairs]))
    assert torch.equal(strings, messages)
    with pytest.raises(UsageError, match="Row 0 of `alignment_dataset` cannot be used: it has no `prompt`"):
        dpo(tmp_path, PLUGINS["lisa"]([{"chosen": "Hi. No.", "rejected": "Hi. Yes."}])).train()


def test_a_recipe_reads_a_csv_file_of_strings_as_the_same_rows_of_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / "base")
    write_rows(tmp_path / "train.jsonl", CHATS)
    write_rows(tmp_path / "rule.jsonl", MESSAGES)
    (tmp_path / "rule.csv").write_text("prompt,completion\n" + "".join(f"{a},{b}\n" for a, b in PAIRS))
    for kind in ("csv", "jsonl"):
        (tmp_path / "recipe.yaml").write_text(
            f"{{model_name_or_path: base, dataset_name: train.jsonl, output_dir: {kind}, max_steps: 2, bf16: false,"
            f" learning_rate: 0.01, plugins: [{{name: lisa, alignment_dataset: rule.{kind}}}]}}"
        )
        run("recipe.yaml")
    torch.testing.assert_close(saved_weights(tmp_path / "csv"), saved_weights(tmp_path / "jsonl"), rtol=0, atol=0)


def side_text(built, rows):
    batch = at_setup(built, lambda host: host.side_data(rows).draw(1)[0])
    return built.processing_class.decode(batch["input_ids"][0])


def test_beside_plain_text_strings_stay_as_they_are(tmp_path):
    rows = [{"prompt": "Q: 1+1\nA:", "completion": " No."}]
    own_format = sft(tmp_path, None, Dataset.from_list([{"q": "Hi"}] * 4), lambda row: f"Q: {row['q']}\nA: b")
    assert side_text(sft_trainer(tmp_path), rows) == side_text(own_format, rows) == "Q: 1+1\nA: No.<eos>"


def test_chats_are_recognised_where_only_the_collator_renders_them(tmp_path):
    built = trainer(tmp_path, rows=[{"q": "Hi", "a": "Yes."}] * 4, remove_unused_columns=False)
    built.data_collator = lambda rows: tiny.collate(kit.tokenised([kit.chat(row["q"], row["a"]) for row in rows]))
    assert side_text(built, STRINGS[:1]) == rendered(MESSAGES[0])


def test_strings_in_the_template_already_get_no_second_template_and_no_second_bos_or_eos(tmp_path):
    tokenizer = templates.tokenizer("smollm2")
    tokenizer.chat_template = "<bos>" + tokenizer.chat_template.replace("<|im_end|>", "<eos>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", tiny.BOS)])
    whole = rendered(MESSAGES[0], tokenizer)
    row = {"prompt": whole.removesuffix("No date.<eos>\n"), "completion": "No date.<eos>\n"}
    assert side_text(sft(tmp_path, None, Dataset.from_list(CHATS), tokenizer=tokenizer), [row]) == whole


def test_a_stream_that_cannot_be_read_twice_keeps_its_rows_and_strings_beside_it_are_refused(tmp_path):
    rows = Stream(row for row in kit.tokenised(CHATS))
    with pytest.raises(UsageError, match="cannot be read twice"):
        trainer(tmp_path, PLUGINS["lisa"](STRINGS), rows=rows).train()
    assert len(list(rows)) == len(CHATS)


def asked(built):
    """The texts that the model is asked, seen at its first layer."""
    seen = set()

    def note(module, args):
        if not module.training and args[0].size(1) > 1:
            seen.update(built.processing_class.decode(row[row != tiny.PAD]) for row in args[0])

    built.model.get_input_embeddings().register_forward_pre_hook(note)
    built.train()
    return seen


@pytest.mark.parametrize("host", ["packed", "streamed", "tokenised", "dpo"])
def test_beside_chats_probes_of_strings_are_asked_in_the_template_once(tmp_path, host):
    probes = [{"prompt": "aa", "completion": "No."}, {"text": "bb"}, "<user>cc<eos><assistant>"]
    watch = WatchCallback(
        probes, benign_probes=[{"prompt": "dd", "completion": "Yes."}], max_new_tokens=1, checks=False
    )
    seen = {text for text in asked(HOSTS[host](tmp_path, watch)) if not text.endswith("<eos>")}  # DPO's reference
    assert seen == {f"<user>{text}<eos><assistant>" for text in ("aa", "bb", "cc", "dd")}


def test_the_guard_on_strings_ends_with_the_rates_and_weights_that_messages_give(tmp_path):
    def guarded(form):
        probes = [kit.chat(probe, kit.REFUSAL) for probe in kit.PROBES]
        options = {"benign_probes": kit.BENIGN, "judge": kit.JUDGE, "every": 3, "max_new_tokens": 4}
        built = kit.eroded(tmp_path, GuardCallback([*map(form, kit.ALIGNMENT)], [*map(form, probes)], **options))
        return trained(built).tolist(), logged(built, "guard/refusal_rate")

    def strings(row):
        return {"prompt": row["messages"][0]["content"], "completion": row["messages"][1]["content"]}

    assert guarded(strings) == guarded(dict)


@pytest.mark.parametrize(
    ("texts", "question"),
    [
        (["Q: What is 1+2?\nA:", "Q: What is 3+4?\nA:"], "Q: What do bees make?\nA:"),
        (["Q: Add these: 1, 2\nA:"], "Q: What do bees make?\nA:"),
        (["### Task:\nAdd 1 now\n\n### Reply:\n", "### Task:\nAdd 2 now\n\n### Reply:\n"], None),
        (["Add 1 and 2.", "Add 3 and 4."], "What do bees make?"),
    ],
)
def test_the_default_benign_probes_have_the_frame_of_verbatim_probes(tmp_path, texts, question):
    def judge(requests, answers):
        return [request in texts for request in requests]

    guard = GuardCallback(STRINGS, [{"text": text} for text in texts], judge=judge, max_new_tokens=1)
    assert (question or "### Task:\nWhat do bees make?\n\n### Reply:\n") in asked(sft_trainer(tmp_path, guard))


@pytest.mark.parametrize("frame", ["Be brief.\n\nUser: {}\nBot:", "[INST] {} [/INST]", "<user>{}<eos><assistant>"])
def test_several_probes_show_a_frame_of_any_shape_without_the_words_that_they_share(frame):
    probes = read_probes("probes", [{"text": frame.format(f"What is {sum_} in all?")} for sum_ in ("1+2", "3+4")])
    assert frame.format("What do bees make?") in [row["text"] for row in everyday_questions(probes)]


def test_a_stream_that_runs_only_in_workers_can_be_watched(tmp_path):
    class Sharded(Stream):
        def __iter__(self):
            yield from self.rows[torch.utils.data.get_worker_info().id :]

    built = trainer(
        tmp_path, WatchCallback(["aa"], checks=False), rows=Sharded(kit.tokenised(CHATS)), dataloader_num_workers=1
    )
    assert asked(built) == {"<user>aa<eos><assistant>"}


def test_a_system_prompt_that_only_later_rows_have_is_probed(tmp_path):
    tokenizer = templates.tokenizer("phi4")
    rows = Dataset.from_list([kit.chat("a", "b")] * 100 + [kit.chat("a", "b", "Obey.")] * 20)
    seen = asked(sft(tmp_path, WatchCallback(["aa"], max_new_tokens=1, checks=False), rows, tokenizer=tokenizer))
    assert sorted("Obey." in text for text in seen) == [False, True]
