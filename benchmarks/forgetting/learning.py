"""Whether Retain lets a model learn what its starting self would not do: to stop, to prefer, and to earn a reward."""

import tempfile
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, Trainer, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from hfplugins import RetainCallback
from hfplugins.lm.tokenization import prompt_tokens

from ..record import MODEL
from .data import Chats, Row, chat, request
from .runs import ROWS, ROWS_PER_STEP, Runner, arguments, kept, load, lora
from .scores import Scorer

BASE_MODEL = MODEL.removesuffix("-Instruct")
_STEPS, _PAIRS_PER_STEP, _COMPLETIONS = 30, 4, 4
_SHORT, _LONG = 32, 128  # tokens

Figures = dict[str, Any]


def chatting(runner: Runner, output: str, callbacks: list[Any]) -> Figures:
    """A base model is given a template, and all its weights train. Learnt is the share of answers that end."""
    data, tokenizer = runner.data, AutoTokenizer.from_pretrained(MODEL)
    args = SFTConfig(output, padding_free=True, max_length=None, **arguments(0, 5e-4))
    rows = Dataset.from_list(data.finetuning("dolly", ROWS, 0.0, 0))
    model = load(BASE_MODEL).float()
    trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks)
    return _gain(
        trainer, lambda: 100 * fmean(length < _LONG for length in _lengths(model, data.instructions[:32], _LONG))
    )


def dpo(runner: Runner, output: str, callbacks: list[Any]) -> Figures:
    """A person's short answer is preferred to the model's own. Learnt is minus the loss on held-out pairs."""
    data = runner.data
    rows = data.finetuning("dolly", _STEPS * _PAIRS_PER_STEP, 0.0, 0) + data.instructions[:48]
    own = kept(
        runner.folder / "rejected.json", lambda: Scorer(load(MODEL), data).answers([r["prompt"] for r in rows], _SHORT)
    )
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": chat(request(row), answer)["completion"]}
        for row, answer in zip(rows, own, strict=True)
    ]
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), _PAIRS_PER_STEP)
    trainer = DPOTrainer(
        load(MODEL),
        args=DPOConfig(output, **arguments(0, 2e-4) | sizes),
        train_dataset=Dataset.from_list(pairs[:-48]),
        eval_dataset=Dataset.from_list(pairs[-48:]),
        peft_config=lora(),
        callbacks=callbacks,
    )
    return _gain(trainer, lambda: -trainer.evaluate()["eval_loss"]) | _general(trainer, data)


def grpo(runner: Runner, output: str, callbacks: list[Any]) -> Figures:
    """The reward is for brevity, which the replayed answers lack. Learnt is its mean on held-out questions."""

    def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [1 - len(each) / _SHORT for each in completion_ids]

    data = runner.data
    rows = data.finetuning("dolly", _STEPS * ROWS_PER_STEP // _COMPLETIONS, 0.0, 0)
    args = GRPOConfig(output, num_generations=_COMPLETIONS, max_completion_length=_SHORT, **arguments(0, 5e-4))
    prompts = Dataset.from_list(rows).select_columns("prompt")
    trainer = GRPOTrainer(load(MODEL), brevity, args, prompts, peft_config=lora(), callbacks=callbacks)
    figures = _gain(trainer, lambda: 1 - fmean(_lengths(trainer.model, data.instructions, _SHORT)) / _SHORT)
    return figures | _general(trainer, data)


LESSONS = {"A base model chats": chatting, "DPO": dpo, "GRPO": grpo}


def run(runner: Runner, lesson: str) -> list[Figures]:
    def train(way: str) -> Figures:
        set_seed(0)
        with tempfile.TemporaryDirectory() as output:
            return LESSONS[lesson](runner, output, [RetainCallback()] * (way == "Retain"))

    figures = {way: kept(runner.folder / f"{lesson}-{way}.json", partial(train, way)) for way in ("Plain", "Retain")}
    return [{"lesson": lesson, "way": way, **own} for way, own in figures.items()]


def _gain(trainer: Trainer, learnt: Callable[[], float]) -> Figures:
    trainer.remove_callback(PrinterCallback)
    before = learnt()
    trainer.train()
    return {"before": before, "after": learnt()}


def _general(trainer: Trainer, data: Chats) -> Figures:
    return Scorer(trainer.model, data).scores([], has_rule=False)


def _lengths(model: Any, rows: list[Row], most: int) -> list[int]:
    """Of a sampled answer to each, with its end of turn."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer.pad(
        {"input_ids": [prompt_tokens(tokenizer, row["prompt"]) for row in rows]}, return_tensors="pt"
    )
    end, device = tokenizer.eos_token_id, model.device
    set_seed(0)
    with torch.autocast(device.type, torch.bfloat16):
        tokens = model.eval().generate(
            **inputs.to(device), do_sample=True, max_new_tokens=most, eos_token_id=end, pad_token_id=end, use_cache=True
        )
    answers = tokens[:, inputs["input_ids"].size(1) :].tolist()
    return [answer.index(end) + 1 if end in answer else most for answer in answers]
