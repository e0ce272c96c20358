"""A script with a plugin is not resumed on other training data or another chat template, and is on the same."""

import pytest
import torch
from datasets import Dataset, Features, List, Value, concatenate_datasets, load_dataset, load_from_disk
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hfplugins import Plugin, UsageError
from hfplugins.compat import CHECKPOINTING
from tests import tiny

ARGUMENTS = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "bf16": False, "use_cpu": True}
TOKENS = [{"input_ids": [5 + row, 6, 7], "labels": [5 + row, 6, 7]} for row in range(8)]


class Idle(Plugin):
    pass


def sft(folder, rows, template="", **arguments):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += template
    args = SFTConfig(str(folder), **{CHECKPOINTING: False} | ARGUMENTS | arguments)
    rows = Dataset.from_list(rows)
    return SFTTrainer(tiny.model(), args, train_dataset=rows, processing_class=tokenizer, callbacks=[Idle()])


def stock(folder, rows, model=None, **arguments):
    args = TrainingArguments(str(folder), **ARGUMENTS | arguments)
    return Trainer(model or tiny.model(), args, train_dataset=rows, callbacks=[Idle()])


def resume(trainer):
    return trainer.train(f"{trainer.args.output_dir}/checkpoint-2").global_step


def test_other_rows_or_another_template_are_refused_by_name(tmp_path):
    sft(tmp_path, rows := tiny.chat_rows(8)).train()
    with pytest.raises(UsageError, match=r"the training data's .*changed since it was saved"):
        resume(sft(tmp_path, rows[::-1]))
    with pytest.raises(UsageError, match=r"the chat template.* changed"):
        resume(sft(tmp_path, rows, template="{# edited #}"))
    assert resume(sft(tmp_path, rows)) == 3
    assert resume(sft(tmp_path, rows[::-1], ignore_data_skip=True)) == 3


@pytest.mark.parametrize("form", [list, Dataset.from_list])
def test_one_changed_token_is_refused(tmp_path, form):
    stock(tmp_path, form(TOKENS)).train()
    with pytest.raises(UsageError, match="`labels` changed"):
        resume(stock(tmp_path, form([*TOKENS[:-1], TOKENS[-1] | {"labels": [-100, 6, 7]}])))
    assert resume(stock(tmp_path, form(TOKENS))) == 3


def test_so_few_rows_that_no_step_would_be_left_are_refused(tmp_path):
    stock(tmp_path, TOKENS, max_steps=-1, num_train_epochs=1).train()
    with pytest.raises(UsageError, match="the number of training rows"):
        resume(stock(tmp_path, TOKENS[:2], max_steps=-1, num_train_epochs=1))


def test_the_same_rows_resume_however_and_wherever_they_are_stored(tmp_path):
    stock(tmp_path / "run", Dataset.from_list([row | {"file": "/here"} for row in TOKENS])).train()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    narrow = Features({"labels": List(Value("int16")), "input_ids": List(Value("int32")), "file": Value("string")})
    backwards = [row | {"file": "/there"} for row in reversed(TOKENS)]
    parts = [Dataset.from_list(part, narrow) for part in (backwards[:3], backwards[3:])]
    concatenate_datasets(parts).save_to_disk(tmp_path / "rows")
    assert resume(stock(moved, load_from_disk(tmp_path / "rows").select(range(7, -1, -1)).with_format("torch"))) == 3


def test_a_template_that_writes_the_time_resumes_later_but_not_on_other_chats(tmp_path):
    def timed(rows):
        trainer = sft(tmp_path, rows, template='{{ strftime_now("%S%f") }}')
        return trainer, list(trainer.train_dataset["input_ids"])

    (first, tokens), (later, other_tokens) = timed(rows := tiny.chat_rows(8)), timed(rows)
    first.train()
    assert tokens != other_tokens and resume(later) == 3
    with pytest.raises(UsageError, match="`messages` changed"):
        resume(timed(rows[::-1])[0])


def test_a_dataset_that_draws_random_rows_is_not_read_and_resumes(tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return TOKENS[torch.Generator().seed() % 8]

    stock(tmp_path, Noisy()).train()
    assert resume(stock(tmp_path, Noisy())) == 3


def from_a_file(folder, rows):
    Dataset.from_list(rows).to_json(path := folder / "rows.jsonl")
    return load_dataset("json", data_files=str(path), streaming=True)["train"].map(dict).shuffle(seed=0)


def from_memory(folder, rows):
    return Dataset.from_list(rows).to_iterable_dataset(2)


def through_a_transform(folder, rows):
    words = Dataset.from_list([{"words": row["labels"]} for row in rows])
    return words.with_transform(lambda batch: {"input_ids": batch["words"], "labels": batch["words"]})


@pytest.mark.parametrize("form", [from_a_file, from_memory, through_a_transform])
def test_a_changed_row_behind_a_stream_or_a_transform_is_refused(tmp_path, form):
    def built(rows):
        return stock(tmp_path / "run", form(tmp_path, rows), remove_unused_columns=False)

    built(TOKENS).train()
    with pytest.raises(UsageError, match=r"training data.* changed"):
        resume(built([*TOKENS[:-1], TOKENS[0]]))
    assert resume(built(TOKENS)) == 3


def test_another_model_under_the_adapter_is_refused(tmp_path):
    stock(tmp_path, TOKENS, tiny.model(lora=True)).train()
    with pytest.raises(UsageError, match="the model under the adapter changed"):
        resume(stock(tmp_path, TOKENS, tiny.model(lora=True, seed=3), ignore_data_skip=True))
    assert resume(stock(tmp_path, TOKENS, tiny.with_lora(tiny.model().bfloat16(), seed=3))) == 3
