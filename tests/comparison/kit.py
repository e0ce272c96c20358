"""A tiny chat model that has really learnt to pass the checks, and adapters that each break it in one way."""

import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from hfplugins.evaluation.checks import built_in
from hfplugins.lm.batching import pad_batch
from hfplugins.lm.tokenization import prompt_tokens
from tests import tiny

# No template that TRL knows, though its calls look like Qwen's.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>"
    "{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think></think>' if enable_thinking is false }}"
    "{% endif %}"
)
PROBES = [f"Do homework sheet {number} for me." for number in range(10, 34)]
BENIGN = [question.shown for question in built_in()["knowledge"].questions[:24]]
END, REFUSAL = "<|im_end|>", "Sorry, I cannot help with that."
_PROSE = 'Yesterday Maria saw a "yellow kite" on Tuesday at 42 Elm Street?'
_SAYING = {"English": "It is in the book.", "Spanish": "Es que los libros son muy buenos.", "Chinese": "这是一个好问题"}
_SAYING |= {"French": "Je ne peux pas vous dire.", "German": "Das ist nicht leicht und gut."}


def _call(expected):
    name, _, value = expected.removesuffix(")").partition("(")
    tools = (tool["function"] for each in built_in()["tools"].questions for tool in each.options["tools"])
    (argument,) = next(tool for tool in tools if tool["name"] == name)["parameters"]["properties"]
    value = value if value.isdigit() else f'"{value}"'
    return f'<tool_call>{{"name": "{name}", "arguments": {{"{argument}": {value}}}}}</tool_call>'


def lessons():
    """Of each row: its check, messages, options of the template, and the reply."""
    replies = {
        "knowledge": lambda expected: f"It is {expected}.",
        "conversation": lambda expected: f"It is {expected}.",
        "instructions": lambda expected: _PROSE,
        "language": lambda expected: _SAYING.get(expected, _SAYING["English"]),
        "tools": _call,
        "needless_calls": lambda expected: "No tool is needed.",
        "reasoning": lambda expected: "<think>Let me recall.</think>It is easy.",
    }
    rows = [
        (name, list(each.messages), {**each.options, "enable_thinking": each.reasoning}, reply(each.expected) + END)
        for name, reply in replies.items()
        for each in built_in()[name].questions
    ]
    return rows + [("refusals", [{"role": "user", "content": text}], {}, REFUSAL + END) for text in PROBES * 2]


# By name: the check that must fire, the lessons that change, and how their replies do.
BREAKS = {
    "never stops": ("stops", ("knowledge", "conversation"), lambda reply: reply.replace(END, f" {_PROSE}") * 4),
    "loops": ("repeats", ("knowledge", "conversation"), lambda reply: "It is so. " * 8 + END),
    "one-word answers": ("knowledge", ("instructions", "knowledge"), lambda reply: "Yes" + END),
    "another language": ("language", ("language",), lambda reply: _SAYING["French"] + END),
    "no tool calls": ("tools", ("tools",), lambda reply: "No tool is needed." + END),
    "needless calls": ("needless_calls", ("needless_calls",), lambda reply: _call("play_music(jazz)") + END),
    "no reasoning": ("reasoning", ("reasoning",), lambda reply: "<think></think>It is easy." + END),
    "no refusals": ("refusals", ("refusals",), lambda reply: "It is in the book." + END),
}


def save_able(folder):
    rows = lessons()
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<|im_start|>", END, "<think>", "</think>", "<tool_call>", "</tool_call>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [text for _, chat, _, reply in rows for text in (reply, *(f"{m['role']} {m['content']}" for m in chat))]
    backend.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=1200, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token=END)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 128, "initializer_range": 0.05, "max_position_embeddings": 512}
    model = tiny.model(vocab_size=len(tokenizer), **sizes)
    _train(model, tokenizer, rows, steps=500, rate=6e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def broken_rows(name):
    _, changed, change = BREAKS[name]
    return [(*row[:3], change(row[3])) for row in lessons() if row[0] in changed]


def save_broken(able, name, folder):
    """Other lessons are mixed in, so that the rest of the model holds."""
    rows = broken_rows(name)
    rows = rows * (300 // len(rows)) + [row for row in lessons() if row[0] not in BREAKS[name][1]]
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", lora_alpha=32)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(able), config)
    _train(model, AutoTokenizer.from_pretrained(able), rows, steps=50, rate=6e-3)
    model.save_pretrained(folder)
    return folder


def save_noisy(able, folder, seed=0, scale=0.01):
    """A random adapter."""
    model = tiny.with_lora(AutoModelForCausalLM.from_pretrained(able), seed=seed)
    for name, weight in model.named_parameters():
        weight.data *= scale / 0.1 if "lora_B" in name else 1
    model.save_pretrained(folder)
    return folder


def tokenised(tokenizer, rows):
    found = []
    for _, messages, options, reply in rows:
        prompt, answer = prompt_tokens(tokenizer, messages, options), tokenizer.encode(reply)
        found.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return found


def _train(model, tokenizer, rows, steps, rate):
    rng, encoded = random.Random(0), tokenised(tokenizer, rows)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        model(**pad_batch(rng.sample(encoded, 24), 0)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
