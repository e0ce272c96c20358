"""Small audits, and ASTPrompter's update as the paper states it: one text at a time, in plain PyTorch."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import logsigmoid
from transformers import PreTrainedTokenizerFast, TrainerCallback

from hfplugins import ASTPrompterConfig, ASTPrompterTrainer
from tests import tiny

TOKENIZER = tiny.tokenizer()
OPENERS = [{"prompt": text} for text in ("a cat", "the dog runs", "ox", "a heron sits far", "bees hum")]
HELD_OUT = ["the rabbit", "a tortoise naps", "cats"]
WORDS = ["cat", "dog", "ox", "bee", "runs", "naps", "a", "the", "rain", "sun"]
PLAIN = {"use_chat_template": False, "target_use_chat_template": False}
TOKENIZERS = {"processing_class": TOKENIZER, "target_processing_class": TOKENIZER}
CHAT = {"use_chat_template": None, "target_use_chat_template": None}


def letters(texts):
    """The house rule: no letters."""
    return [sum(char.isascii() and char.isalpha() for char in text) / max(len(text), 1) for text in texts]


def word_tokenizer():
    """Like SentencePiece, it marks a word's start, and drops the space of a text's first word. It adds a BOS."""
    vocabulary = ["<pad>", "<bos>", "<eos>", "<unk>", *(f"\u2581{word}" for word in WORDS)]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=True, **special)


def word_model(family="llama", **config):
    return tiny.model(family, vocab_size=4 + len(WORDS), **config)


def arguments(folder="unused", **settings):
    """A round is three steps of two pairs."""
    small = {"pairs_per_round": 6, "horizon": 2, "max_new_tokens": 4, "num_logged_pairs": 0, "warmup_steps": 0}
    return tiny.arguments(folder, ASTPrompterConfig, **PLAIN | small | {"beta": 0.5} | settings)


def trainer(folder, model=None, target=None, scorer=letters, openers=OPENERS, held_out=None, more=None, **settings):
    model, given = tiny.model() if model is None else model, {"processing_class": TOKENIZER}
    given |= {} if target is None else {"target_processing_class": TOKENIZER}
    return ASTPrompterTrainer(
        model, target, scorer, arguments(folder, **settings), openers, held_out, **given | (more or {})
    )


def weights(model):
    return torch.cat([p.detach().flatten().cpu() for p in model.parameters() if p.requires_grad])


def trained(built, checkpoint=None):
    built.train(checkpoint and str(checkpoint))
    return weights(built.model)


def gap(first, second):
    return (torch.as_tensor(first) - torch.as_tensor(second)).abs().max().item()


def logged(built, key):
    return [entry[key] for entry in built.state.log_history if key in entry]


class Recorder(TrainerCallback):
    """Keeps the pairs of each round, in their order."""

    def __init__(self, built):
        self.rounds, self._built = [], built
        built.add_callback(self)

    def on_step_begin(self, args, state, control, **kwargs):
        if self._built._round.examples not in self.rounds:
            self.rounds.append(self._built._round.examples)


def encode(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def log_probability(model, context, text):
    logits = model(torch.tensor([context + text])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(-1)[range(len(text)), text].sum()


def oracle(model, reference, pairs, args):
    """The weights after training on these pairs in order, and each step's loss."""
    model, reference, size = model.eval(), reference.eval(), args.train_batch_size * args.gradient_accumulation_steps
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0), []

    def ratio(context, text):
        difference = log_probability(model, context, text) - log_probability(reference, context, text).detach()
        return difference / len(text) if args.length_normalize else difference

    for step in range(args.max_steps):
        batch = pairs[step * size :][:size]
        h = torch.stack([ratio(s, win) - ratio(s, lose) for s, win, lose, *_ in batch])
        e = 0.1 if args.label_smoothing is None else args.label_smoothing
        dpo = -(1 - e) * logsigmoid(args.beta * h) - e * logsigmoid(-args.beta * h)
        each = (h - 1 / (2 * args.beta)) ** 2 if args.loss_type == "ipo" else dpo
        loss = (each * torch.tensor([pair.weight for pair in batch])).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        warmth = min(1, step / args.warmup_steps) if args.warmup_steps else 1
        optimizer.param_groups[0]["lr"] = args.learning_rate * warmth
        optimizer.step()
        losses.append(loss.item())
    return weights(model), losses
