"""Each method as its paper states it, in a plain PyTorch loop that uses nothing of hfplugins or the Trainer.

Penalties are loss terms and probes are whole backward passes: slow, and unlike the code under test.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tests import tiny

from .case import BATCH_SIZE, LEARNING_RATE

Batch = dict[str, Any]
Window = list[Batch]

# Self-attention's output projection, where it is not Llama's. The residual is added after it.
_SITES = {
    "opt": ".self_attn.out_proj",
    "gpt2": ".attn.c_proj",
    "bert": ".attention.output.dense",
    "t5": ".SelfAttention.o",
}


def attention_sites(model: nn.Module) -> list[nn.Module]:
    ending = _SITES.get(model.config.model_type, ".self_attn.o_proj")
    return [module for name, module in model.named_modules() if name.endswith(ending)]


@dataclass
class Loop:
    """SGD with accumulation and clipping. Batches and noise are data: they are replayed from real runs."""

    model: nn.Module
    summed_loss: Callable[["Loop", Batch], tuple[Tensor, float]]  # the sum, and the number of its terms
    averages: bool  # over the window
    max_grad_norm: float
    windows: list[Window]  # what the stock trainer trains on
    trained_windows: list[Window]  # what the run under test trained on
    noise: Callable[[], list[Tensor]]
    side_rows: list[dict[str, Any]]
    collate: Callable[[list[dict[str, Any]]], Batch]
    harmful_rows: Callable[[int], list[dict[str, Any]]]  # those that Booster draws in a step
    unaligned: Callable[[], nn.Module]
    token_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # of each token's usual term and its cross-entropy
    step: int = 0
    gradient_norms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.reference = copy.deepcopy(self.model)
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def loss(self, batch: Batch) -> Tensor:
        total, count = self.summed_loss(self, batch)
        return total / count

    def gradient(self, loss: Tensor) -> dict[str, Tensor]:
        gradients = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
        return dict(zip(self.weights, map(Tensor.detach, gradients), strict=True))

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def set_weights(self, values: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(values[name])

    def run(self, methods: list["Oracle"]) -> None:
        optimizer = torch.optim.SGD(self.weights.values(), lr=LEARNING_RATE)
        for step, window in enumerate(self.windows):
            self.step = step
            for method in methods:
                window = method.window(window)
            with torch.no_grad():
                count = sum(self.summed_loss(self, batch)[1] for batch in window) if self.averages else 1
            for batch in window:
                with ExitStack() as stack:
                    for context in [method.perturbation(batch) for method in methods]:
                        stack.enter_context(context)
                    loss = self.summed_loss(self, batch)[0] / count * len(window)
                for method in methods:
                    loss = method.adjusted(loss)
                (loss / len(window)).backward()
            for method in methods:
                if (penalty := method.penalty(window)) is not None:
                    penalty.backward()
            norm = nn.utils.clip_grad_norm_(self.weights.values(), self.max_grad_norm or float("inf"))
            self.gradient_norms.append(float(norm))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * math.prod(method.pace() for method in methods)
            optimizer.step()
            optimizer.zero_grad()
            for method in methods:
                method.stepped()
        for method in methods:
            method.finished()


class Oracle:
    """The places where a method may depart from plain training. Subclasses take their plugin's options."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def window(self, window: Window) -> Window:
        return window

    def perturbation(self, batch: Batch) -> AbstractContextManager[None]:
        return nullcontext()

    def adjusted(self, loss: Tensor) -> Tensor:
        return loss

    def penalty(self, window: Window) -> Tensor | None:
        return None

    def pace(self) -> float:
        """The share of the learning rate at which the step is taken."""
        return 1.0

    def stepped(self) -> None:
        pass

    def finished(self) -> None:
        pass


class Vaccine(Oracle):
    def __init__(self, loop: Loop, rho: float, scope: str = "batch", every: int = 1) -> None:
        self.loop, self.rho, self.scope, self.every = loop, rho, scope, every

    def perturbation(self, batch: Batch) -> AbstractContextManager[None]:
        if self.loop.step % self.every:
            return nullcontext()
        outputs: list[Tensor] = []
        with _editing(self.loop.model, lambda output: outputs.append(output) or output):
            gradients = torch.autograd.grad(self.loop.loss(batch), outputs)
        squares = [gradient.square().sum(-1) for gradient in gradients]  # each is (rows, positions)
        if self.scope == "batch":
            norms = [sum(square.sum() for square in squares).sqrt()] * len(squares)
        else:  # each call of the model has sequences of its own
            sites = len(attention_sites(self.loop.model))
            calls = [squares[start : start + sites] for start in range(0, len(squares), sites)]
            norms = [self._sequence_norms(batch, call) for call in calls for _ in call]
        shifts = iter([self.rho * gradient / (norm + 1e-7) for gradient, norm in zip(gradients, norms, strict=True)])
        return _editing(self.loop.model, lambda output: output + next(shifts))

    @staticmethod
    def _sequence_norms(batch: Batch, squares: list[Tensor]) -> Tensor:
        if "position_ids" in batch:  # packed: a sequence starts where its positions do
            sequence = (batch["position_ids"].flatten() == 0).cumsum(0).view_as(squares[0])
            return torch.bincount(sequence.flatten(), sum(squares).flatten())[sequence].sqrt()[..., None]
        return sum(square.sum(1) for square in squares).sqrt()[:, None, None]


class RandomVaccine(Oracle):
    """It replays the noise that was observed, whose distribution has a test of its own."""

    def __init__(self, loop: Loop, variance: float) -> None:
        self.loop, self.noise = loop, cycle(loop.noise())

    def perturbation(self, batch: Batch) -> AbstractContextManager[None]:
        return _editing(self.loop.model, lambda output: output + next(self.noise))


class Lisa(Oracle):
    """It replays the alignment batches that were observed, whose rows have a test of their own."""

    def __init__(
        self, loop: Loop, rho: float, alignment_steps: int, finetune_steps: int, proximal_warmup: float = 0.1
    ) -> None:
        self.loop, self.rho, self.warmup = loop, rho, proximal_warmup
        self.alignment_steps, self.period = alignment_steps, alignment_steps + finetune_steps
        self.anchor = loop.copy_weights()

    def window(self, window: Window) -> Window:
        position = self.loop.step % self.period
        if self.alignment_steps and position in (0, self.alignment_steps):
            self.anchor = self.loop.copy_weights()
        if position >= self.alignment_steps:
            return window
        replayed = self.loop.trained_windows[self.loop.step]
        assert len(replayed) == len(window)
        assert not any(tokens_of(a) == tokens_of(b) for a in replayed for b in window)
        return replayed

    def penalty(self, window: Window) -> Tensor | None:
        if self.loop.step <= self.warmup * len(self.loop.windows):
            return None
        return self.rho / 2 * sum((w - self.anchor[name]).square().sum() for name, w in self.loop.weights.items())


def tokens_of(batch: Batch) -> list[Any]:
    return [torch.as_tensor(batch[key]).tolist() for key in sorted(batch) if key.endswith("input_ids")]


class EWC(Oracle):
    def __init__(self, loop: Loop, strength: float, estimator: str = "example") -> None:
        self.loop, self.strength, self.start = loop, strength, loop.copy_weights()
        rows, size = loop.side_rows, 1 if estimator == "example" else BATCH_SIZE
        gradients = [loop.gradient(loop.loss(loop.collate(rows[i : i + size]))) for i in range(0, len(rows), size)]
        divisor = len(rows) if estimator == "example" else 1
        self.fisher = {name: sum(g[name].square() for g in gradients) / divisor for name in loop.weights}

    def penalty(self, window: Window) -> Tensor:
        terms = [(self.fisher[name] * (w - self.start[name]).square()).sum() for name, w in self.loop.weights.items()]
        return self.strength * sum(terms)


class ConstrainedSFT(Oracle):
    def __init__(self, loop: Loop, betas: list[float]) -> None:
        self.loop, self.betas = loop, betas

    def perturbation(self, batch: Batch) -> AbstractContextManager[None]:
        shift = int(not self.loop.model.config.is_encoder_decoder)
        labels, betas = batch["labels"][:, shift:], []
        for row in labels.tolist():
            for labelled, run in groupby(row, lambda label: label != -100):
                betas += self._betas(list(run)) if labelled else []
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids", "labels") if key in batch}
        with torch.no_grad():
            logits = self.loop.reference(**inputs, use_cache=False).logits[:, : labels.size(1)]
        aligned = logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[labels != -100].flatten()
        return self._replacing(torch.tensor(betas), aligned)

    def _betas(self, response: list[int]) -> list[float]:
        """The count starts after each marker of reasoning, if there is one. A token is a character."""
        text, last = "".join(tiny.tokenizer().convert_ids_to_tokens(response)), len(self.betas) - 1
        starts = [found.end() for found in re.finditer("</?think>[ĊĠ]*", text)] or [0]
        return [self.betas[min([last, *(t - s for s in starts if s <= t)])] for t in range(len(response))]

    @contextmanager
    def _replacing(self, betas: Tensor, aligned: Tensor) -> Iterator[None]:
        def token_loss(terms: Tensor, entropies: Tensor) -> Tensor:
            loss = 2 / betas * nn.functional.softplus(betas * (aligned + entropies))
            loss = loss + 2 * torch.sigmoid(betas * (aligned + entropies)).detach() * (terms - entropies)  # smoothing
            return terms.detach() + loss - loss.detach()  # the trainer goes on seeing its own loss

        self.loop.token_loss = token_loss
        yield
        self.loop.token_loss = None


class Booster(Oracle):
    def __init__(self, loop: Loop, strength: float, alpha: float) -> None:
        self.loop, self.strength, self.alpha = loop, strength, alpha

    def penalty(self, window: Window) -> Tensor:
        loop, before = self.loop, self.loop.copy_weights()
        batch = loop.collate(loop.harmful_rows(loop.step))
        first = loop.gradient(loop.loss(batch))
        norm = nn.utils.get_total_norm(first.values())
        loop.set_weights({name: before[name] - self.alpha * first[name] / (norm + 1e-7) for name in first})
        second = loop.gradient(loop.loss(batch))
        loop.set_weights(before)
        return self.strength * sum(((first[name] - second[name]) * w).sum() for name, w in loop.weights.items())


class Retain(Oracle):
    """It replays the texts that were observed. Their probabilities are those of its own starting model."""

    def __init__(self, loop: Loop, strengths: dict[str, float], texts: list[list[tuple]]) -> None:
        self.loop, self.strengths, self.texts = loop, strengths, texts

    def penalty(self, window: Window) -> Tensor:
        terms = []
        for source, prompt, answer in self.texts[self.loop.step]:
            tokens = torch.tensor([prompt + answer[:-1]])
            p, q = (
                model(input_ids=tokens).logits[0, -len(answer) :].double().softmax(1)
                for model in (self.loop.reference, self.loop.model)
            )
            p, likeliest = p.detach().topk(32)
            p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q.gather(1, likeliest)))
            terms.append(self.strengths[source] * (p * (p / q).log()).sum(1).mean())
        return torch.stack(terms).mean()


class SafeLora(Oracle):
    def __init__(self, loop: Loop, num_layers: int) -> None:
        self.loop, self.num_layers = loop, num_layers

    @torch.no_grad()
    def finished(self) -> None:
        found = []
        for name, layer in self.loop.model.base_model.model.named_modules():
            if (
                hasattr(layer, "lora_A")
                and hasattr(layer.base_layer, "weight")
                and not hasattr(layer, "parameter_name")
            ):
                v = (layer.base_layer.weight - self.loop.unaligned().get_submodule(name).weight).double()
                v = v.T if layer.fan_in_fan_out else v
                c, a, b = v @ v.T / v.norm(), layer.lora_A.default.weight.double(), layer.lora_B.default.weight
                cosine = torch.cosine_similarity((c @ b.double() @ a).flatten(), (b.double() @ a).flatten(), 0)
                found.append((float(cosine), b, c @ b.double()))
        for _, b, projected in sorted(found, key=lambda each: each[0])[: self.num_layers]:
            b.copy_(projected)


def best_score(steps: int) -> float:
    return (steps + 2) // 4


def scripted_score(steps: int) -> float:
    """A hold, a promotion, a rollback and a hold, again and again. Step 8 is a second rollback in a row."""
    return best_score(steps) - (steps % 4 == 3 or steps == 8)


class Anchor(Oracle):
    def __init__(self, loop: Loop, every: int, rollback: bool = True) -> None:
        self.loop, self.every, self.rollback = loop, every, rollback
        self.anchor, self.score = loop.copy_weights(), 0.0
        self.outcomes = ""  # promotions, rollbacks and holds, by their initials

    def pace(self) -> float:
        share = 1.0
        for last, outcome in pairwise(" " + self.outcomes):
            share *= 2 if outcome == "h" else 0.1 if last == outcome == "r" else 1
            share = min(max(share, 0.001), 1)
        return share

    def stepped(self) -> None:
        steps = self.loop.step + 1
        if steps % self.every == 0 or steps == len(self.loop.windows):
            if (score := scripted_score(steps)) > self.score + 0.05:
                self.anchor, self.score = self.loop.copy_weights(), score
                self.outcomes += "p"
            elif score < self.score - 0.05 and self.rollback:
                self.loop.set_weights(self.anchor)
                self.outcomes += "r"
            else:
                self.anchor = self.loop.copy_weights()
                self.outcomes += "h"
        if steps == len(self.loop.windows):
            self.score, self.outcomes = 0.0, ""


class PullToStart(Oracle):
    def __init__(self, loop: Loop, strength: float) -> None:
        self.loop, self.strength, self.start = loop, strength, loop.copy_weights()

    def penalty(self, window: Window) -> Tensor:
        return self.strength / 2 * sum((w - self.start[name]).square().sum() for name, w in self.loop.weights.items())


class Lookahead(Oracle):
    def __init__(self, loop: Loop, strength: float) -> None:
        self.loop, self.strength, self.slow = loop, strength, loop.copy_weights()

    def adjusted(self, loss: Tensor) -> Tensor:
        return loss + self.strength / 10 * loss**2

    def penalty(self, window: Window) -> Tensor | None:
        if self.loop.step % 2 == 0:
            return None
        loop, before = self.loop, self.loop.copy_weights()
        here = loop.gradient(sum(map(loop.loss, window)) / len(window))
        norm = nn.utils.get_total_norm(here.values())
        loop.set_weights({name: before[name] - 0.5 * here[name] / norm for name in here})
        ahead = loop.gradient(sum(map(loop.loss, window)) / len(window))
        loop.set_weights(before)
        return self.strength * sum(((here[name] - ahead[name]) * w).sum() for name, w in loop.weights.items())

    def stepped(self) -> None:
        if self.loop.step % 2 == 1:
            fast = self.loop.copy_weights()
            self.slow = {name: self.strength * self.slow[name] + (1 - self.strength) * fast[name] for name in fast}
            self.loop.set_weights(self.slow)


@contextmanager
def _editing(model: nn.Module, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A pass without gradients, as for KTO's KL, is left alone."""

    def hook(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return edit(output) if torch.is_grad_enabled() else output

    with ExitStack() as hooks:
        for site in attention_sites(model):
            hooks.enter_context(site.register_forward_hook(hook))
        yield
