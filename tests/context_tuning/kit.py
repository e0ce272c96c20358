"""Small tasks and trainers, and Context Tuning as the paper states it: one pair at a time, in plain PyTorch."""

import math
import random
from contextlib import nullcontext

import torch
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from hfplugins import ContextTuningConfig, ContextTuningTrainer
from hfplugins.compat import CACHE
from hfplugins.isolation import derive_seed
from tests import tiny
from tests.libraries import works_or_names_its_needs

TOKENIZER = tiny.tokenizer()
WORDS = {"pet": ["cat", "dog", "rabbit"], "plant": ["oak", "fern", "ivy"], "pan": ["wok", "skillet"]}


def rows(count, seed=0):
    rng = random.Random(seed)
    kinds = [rng.choice(list(WORDS)) for _ in range(count)]
    return [{"input": f"{rng.choice(WORDS[k])} {i}", "output": k, "options": list(WORDS)} for i, k in enumerate(kinds)]


DEMOS, QUERIES = rows(5), rows(7, seed=1)


def arguments(folder, **settings):
    defaults = {"max_steps": -1, "num_train_epochs": 3, "lr_scheduler_type": "cosine", "learning_rate": 2.0}
    return tiny.arguments(folder, ContextTuningConfig, **defaults | {"max_grad_norm": 0.02} | settings)


def trainer(folder, model=None, demos=DEMOS, queries=QUERIES, tokenizer=TOKENIZER, callbacks=(), **settings):
    model = tiny.model() if model is None else model
    args = arguments(folder, **settings)
    is_gemma = args.variant == "kv" and type(model).__name__.startswith(("Gemma2", "Gemma3ForCausal"))
    with works_or_names_its_needs("Context Tuning of Gemma's cache") if is_gemma else nullcontext():
        return ContextTuningTrainer(model, args, demos, queries, tokenizer, callbacks=callbacks)


def weights(built):
    return built.model.prompt_encoder["default"].embedding.weight.detach().to("cpu", copy=True)


def encode(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def context_of(demos):
    return encode(" ".join(f"{row['input']} {row['output']}" for row in demos))


@torch.no_grad()
def plain_loss(model, before, option):
    """An option's mean loss, from one uncached pass over the text."""
    logits = model.eval()(torch.tensor([before + option])).logits[0]
    return cross_entropy(logits[-len(option) - 1 : -1], torch.tensor(option)).item()


def plain_losses(model, before, queries):
    return [
        [plain_loss(model, before + encode(row["input"] + " "), encode(option)) for option in row["options"]]
        for row in queries
    ]


def gap(first, second):
    return (torch.as_tensor(first).cpu() - torch.as_tensor(second).cpu()).abs().max().item()


def oracle(model, demos, args):
    """The tuned weights in PEFT's layout, and each step's loss. The model builds every mask itself."""
    model, context = model.eval().requires_grad_(False), torch.tensor([context_of(demos)])
    if args.variant == "kv":
        cache = model(context, use_cache=True, **{CACHE: DynamicCache()})[CACHE]
        tuned = [half.clone().requires_grad_() for layer in cache.layers for half in (layer.keys, layer.values)]
    else:
        tuned = [model.get_input_embeddings()(context).clone().requires_grad_()]
    optimizer = (torch.optim.SGD if args.optim == "sgd" else torch.optim.AdamW)(tuned, weight_decay=0)
    ends = [0] + [len(context_of(demos[: i + 1])) for i in range(len(demos))]
    steps, losses = int(args.num_train_epochs), []
    for step in range(steps):
        parts = []
        for i, row in enumerate(demos):
            generator = torch.Generator().manual_seed(derive_seed(args.seed, "token_dropout", step, i))
            mask = torch.rand(context.size(1), generator=generator) >= args.token_dropout
            mask[ends[i] : ends[i + 1]] &= not args.leave_one_out
            pair, output = torch.tensor([encode(f" {row['input']} {row['output']}")]), encode(row["output"])
            mask = torch.cat([mask[None], torch.ones_like(pair)], 1)
            positions = torch.arange(mask.size(1))[None]
            if args.variant == "kv":
                cache = DynamicCache(zip(tuned[::2], tuned[1::2], strict=True))
                inputs = {"input_ids": pair, CACHE: cache, "position_ids": positions[:, context.size(1) :]}
            else:
                embeddings = torch.cat([*tuned, model.get_input_embeddings()(pair)], 1)
                inputs = {"inputs_embeds": embeddings, "position_ids": positions}
            logits = model(**inputs, attention_mask=mask).logits[0]
            parts.append(cross_entropy(logits[-len(output) - 1 : -1], torch.tensor(output), reduction="none"))
        optimizer.zero_grad()
        (loss := torch.cat(parts).mean()).backward()
        torch.nn.utils.clip_grad_norm_(tuned, args.max_grad_norm)
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.step()
        losses.append(loss.item())
    flat = (
        tuned[0][0]
        if args.variant == "prompt"
        else torch.cat([half[0].transpose(0, 1).flatten(1) for half in tuned], 1)
    )
    return flat.detach(), losses
