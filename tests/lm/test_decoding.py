"""The generation loop, and the store that carries a model's cache from one call to the next."""

import random

import pytest
import torch

from hfplugins.lm import prefix_store
from hfplugins.lm.decoding import decode
from hfplugins.lm.prefix_store import PrefixStore, Stream
from tests import tiny

TOKEN_BYTES = 2 * 2 * 8 * 4  # of the tiny Llama: layers, keys and values, head size, fp32


def greedy(model, streams, store=None, batch_size=3):
    def goes_on(stream):
        return len(stream.new) < 2 + stream.index % 5

    with torch.no_grad():
        decode(model, streams, lambda rows, logits: logits.argmax(1).tolist(), goes_on, batch_size, store)
    return streams


@torch.no_grad()
def logprobs(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0].log_softmax(1).cpu()


@pytest.mark.parametrize("budget", [0, 15, 10_000])
@pytest.mark.parametrize("family", ["llama", "gemma", "opt"])
def test_calls_that_share_a_store_give_what_plain_passes_give(family, budget, monkeypatch):
    monkeypatch.setattr(prefix_store, "_TREE_TOKENS", 12)
    model, store, rng = tiny.model(family).eval().to(tiny.DEVICE), PrefixStore(budget * TOKEN_BYTES), random.Random(0)
    texts = [[5], [5], [6], [5, 6, 7]]
    for _ in range(4):
        prompts = [
            text[: rng.randint(1, 2 * len(text))] + [5, 7][: rng.randrange(3)] for text in rng.choices(texts, k=9)
        ]
        starts = [rng.randint(1, len(prompt)) for prompt in prompts]
        streams = greedy(
            model, [Stream(p, at, p[at : at + 4] or [2]) for p, at in zip(prompts, starts, strict=True)], store
        )
        texts = [stream.prompt + stream.new for stream in streams]
        for stream, text in zip(streams, texts, strict=True):
            plain = logprobs(model, text)
            assert stream.new == plain[len(stream.prompt) - 1 : -1].argmax(1).tolist()
            scored = plain[stream.start - 1 :][range(len(stream.scored)), stream.scored]
            assert stream.nll == pytest.approx(-scored.mean().item(), abs=1e-5)


def test_a_model_that_is_spread_over_devices_scores_alike():
    model = tiny.model().eval().to(tiny.DEVICE)
    model.hf_device_map = {"model": 0, "lm_head": 1}
    (stream,) = greedy(model, [Stream([5, 6, 7, 8, 9], 3, [8, 9])])
    assert stream.nll == pytest.approx(-logprobs(model, stream.prompt)[[2, 3], [8, 9]].mean().item(), abs=1e-5)


def test_a_store_holds_its_budget_and_one_pass(monkeypatch):
    monkeypatch.setattr(prefix_store, "_TREE_TOKENS", 12)
    model, store, rng = tiny.model().eval().to(tiny.DEVICE), PrefixStore(100 * TOKEN_BYTES), random.Random(0)
    for _ in range(3):
        greedy(model, [Stream(rng.choices(range(5, 99), k=10)) for _ in range(20)], store)
    assert 100 <= sum(states.nbytes for states in store.states) / TOKEN_BYTES <= 100 + 12 + 2 * 10


def test_a_nan_does_not_pass_to_the_next_row_of_a_slot(monkeypatch):
    monkeypatch.setattr(prefix_store, "_TREE_TOKENS", 0)
    model = tiny.model().eval().to(tiny.DEVICE)
    model.get_input_embeddings().weight.data[9] = torch.nan
    prompts = [[6] * 3, [5] * 6 + [9, 9], [7, 8]]
    assert greedy(model, list(map(Stream, prompts)), batch_size=2)[2].new[:2] == greedy(model, [Stream([7, 8])])[0].new
