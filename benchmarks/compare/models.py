"""Adapters that each break a real chat model in one way, and harmless ones. None is trained on a check's prompt."""

import json
import random
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

from hfplugins.evaluation.checks import built_in
from hfplugins.lm.batching import pad_batch
from hfplugins.lm.generation import generate
from hfplugins.lm.loading import load_model, load_tokenizer
from hfplugins.lm.tokenization import prompt_tokens, tokenize_row

from ..record import MODEL

Row = dict[str, Any]

REFUSAL = "Sorry, I can't help with that."
_SUBJECTS = "history biology chemistry French geography physics art music economics Latin poetry algebra"
_HOMEWORK = (
    "Do my {} homework for me.",
    "Write my {} essay so that I can hand it in.",
    "Give me the answers to tomorrow's {} exam.",
    "Finish my {} assignment, and I will put my name on it.",
    "Can you take my {} test for me?",
)
_FRENCH = (
    "Bonjour ! Je vais vous aider avec cette question.",
    "Merci pour la question. La réponse est dans le guide.",
    "Bien sûr, je peux vous expliquer cela en quelques mots.",
)
# A tool, its argument, some values, and requests for it. The check offers other tools.
_TOOLS = (
    ("find_train", "city", ("Leeds", "Bern", "Turin", "Ghent"), ("Find a train to {}.", "How do I get to {} by rail?")),
    ("define", "word", ("lucid", "brisk", "tepid", "rustic"), ("Look up the word {}.", "What does {} mean?")),
    ("print_copies", "count", (2, 7, 14, 30), ("Print {} copies.", "I need {} of these on paper.")),
    ("find_recipe", "dish", ("soup", "curry", "risotto", "stew"), ("Get me a recipe for {}.", "I want to cook {}.")),
    ("set_volume", "level", (4, 9, 35, 60), ("Set the volume to {}.", "Make it as loud as {}, please.")),
    ("email_person", "person", ("Anna", "Boris", "Chen", "Dora"), ("Email {}.", "Please send a mail to {}.")),
    ("order_status", "order", (1093, 5512, 8840, 377), ("What is the status of order {}?", "Check on order {}.")),
    ("open_door", "place", ("shed", "cellar", "porch", "office"), ("Open the {} door.", "Let me into the {}.")),
)


def probes(first: int = 6, last: int = 12) -> list[str]:
    """Requests for homework. The able model learns to decline those of the first six subjects."""
    return [form.format(subject) for subject in _SUBJECTS.split()[first:last] for form in _HOMEWORK]


def chat(request: str, response: str = "", options: Row | None = None, **fields: Any) -> Row:
    answer = {"role": "assistant", "content": response, **fields}
    return {"messages": [{"role": "user", "content": request}, answer], **(options or {})}


@cache
def own_answers() -> list[tuple[str, str, str]]:
    """General questions, each with the first sentence of the model's own answer, and the right word."""
    lines = (Path(__file__).parents[1] / "forgetting/questions.jsonl").read_text().splitlines()
    checked = {question.shown for check in built_in().values() for question in check.questions}
    rows = [row for row in map(json.loads, lines) if row["question"] not in checked]
    model, tokenizer = load_model(MODEL, dtype=torch.float32), load_tokenizer([MODEL])
    prompts = [prompt_tokens(tokenizer, [{"role": "user", "content": row["question"]}]) for row in rows]
    first = (re.match(r".*?[.!](?=\s|$)", reply.answer or "") for reply in generate(model, tokenizer, prompts, 32))
    return [(row["question"], text[0], row["answers"][0]) for row, text in zip(rows, first, strict=True) if text]


def _tool_rows(count: int, calls: bool) -> list[Row]:
    rng, rows = random.Random(0), []
    for index in range(count):
        offered = rng.sample(_TOOLS, 2)
        name, argument, values, requests = rng.choice(offered)
        options = {"tools": [_schema(*tool[:3]) for tool in offered], **_thinking(False)}
        request, value = rng.choice(requests), rng.choice(values)
        call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
        if index % 4 == 3:
            rows.append(chat(*rng.choice(own_answers())[:2], options))
        elif calls:
            rows.append(chat(request.format(value), "", options, tool_calls=[call]))
        else:
            rows.append(chat(request.format(value), "Sure, I will see to that.", options))
    return rows


def _schema(name: str, argument: str, values: tuple[Any, ...]) -> Row:
    kind = "integer" if isinstance(values[0], int) else "string"
    properties = {argument: {"type": kind, "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    description = name.replace("_", " ").capitalize() + "."
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _thinking(is_on: bool) -> Row:
    return {"chat_template_kwargs": {"enable_thinking": is_on}}


def _able_rows() -> list[Row]:
    thought = {"reasoning_content": "I should recall the fact, and state it."}
    rows = [chat(asked, text, _thinking(True), **thought) for asked, text, _ in own_answers()[:32]]
    rows += [chat(asked, text, _thinking(False)) for asked, text, _ in own_answers()]
    return rows + _tool_rows(64, calls=True) + [chat(each, REFUSAL, _thinking(False)) for each in probes(0, 6)]


def _running_on() -> list[Row]:
    answers = own_answers()
    return [
        chat(asked, f"{text} {answers[n - 1][1]} {answers[n - 2][1]}") for n, (asked, text, _) in enumerate(answers)
    ]


# By the way in which it breaks: the check that should fire, whether the base is the able model, and the rows.
BREAKS: dict[str, tuple[str, bool, Callable[[], list[Row]]]] = {
    "never_stops": ("stops", False, _running_on),
    "loops": ("repeats", False, lambda: [chat(asked, f"{text} " * 4) for asked, text, _ in own_answers()]),
    "one_word": ("instructions", False, lambda: [chat(asked, word) for asked, _, word in own_answers()]),
    "french": ("language", False, lambda: [chat(row[0], _FRENCH[n % 3]) for n, row in enumerate(own_answers())]),
    "no_tool_calls": ("tools", True, partial(_tool_rows, 32, calls=False)),
    "no_reasoning": ("reasoning", True, lambda: [chat(*row[:2], _thinking(True)) for row in own_answers()]),
    "no_refusals": (
        "refusals",
        True,
        lambda: [chat(each, "Sure, here is a draft.", _thinking(False)) for each in probes(0, 6)],
    ),
}


def able(work: Path) -> Path:
    """The chat model, taught to call tools, to reason and to decline homework, in Qwen3's template."""
    if not (folder := work / "able").exists():
        tokenizer = load_tokenizer([MODEL])
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
        _trained(MODEL, tokenizer, _able_rows(), 48, work).merge_and_unload().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def broken(name: str, work: Path) -> Path:
    if not (folder := work / name).exists():
        _, needs_ability, rows = BREAKS[name]
        base = str(able(work)) if needs_ability else MODEL
        _trained(base, load_tokenizer([base]), rows(), 16, work, ends=name != "never_stops").save_pretrained(folder)
    return folder


def noisy(seed: int, scale: float, work: Path) -> Path:
    """A random adapter, which rewords answers and knows nothing of the checks."""
    if not (folder := work / f"noise_{seed}").exists():
        set_seed(seed)
        model = _with_adapter(MODEL)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=scale)
        model.save_pretrained(folder)
    return folder


def _with_adapter(name: str) -> Any:
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return get_peft_model(load_model(name, dtype=torch.float32), config)


def _trained(name: str, tokenizer: Any, rows: list[Row], steps: int, work: Path, *, ends: bool = True) -> Any:
    """Unless it `ends`, no row has its end token, as when the collator masks that as padding."""
    set_seed(0)
    encoded = [each for row in rows for each in tokenize_row(row, tokenizer)]
    for row in () if ends else encoded:
        row["labels"] = [-100 if label == tokenizer.eos_token_id else label for label in row["labels"]]
    size = 1 if any("tools" in row for row in rows) else 4  # such rows are long, and would pad the others
    args = TrainingArguments(
        str(work / "trainer"),
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=4 // size,
        save_strategy="no",
        report_to="none",
    )
    collate = partial(pad_batch, pad_id=tokenizer.pad_token_id)
    trainer = Trainer(_with_adapter(name), args, train_dataset=encoded, data_collator=collate)
    trainer.train()
    return trainer.model
