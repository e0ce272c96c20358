"""Per-row squared gradients from batched passes equal those from a loop, or the loop is used."""

from functools import partial

import pytest
import torch
from transformers import Trainer

from .. import tiny
from ..libraries import has
from ..training import at_setup, dpo_trainer, sft_trainer, trainer

COUNT = 12


def estimate(build, rows, batch_size):
    """The squared gradients, and how many passes with gradients they took."""

    def measure(host):
        passes = []
        with host.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled())):
            squares = host.squared_gradients(host.side_data(rows), host.weights.names, per_row=True)
        return torch.cat([values.flatten() for values in squares.values()]), sum(passes)

    return at_setup(build(per_device_eval_batch_size=batch_size, per_device_train_batch_size=6), measure)


def family_case(family):
    def build(folder, **arguments):
        model = tiny.model(family, lora=True, dropout=0.0 if family == "moe" else 0.1)
        return trainer(folder, model=model, rows=tiny.token_rows(4, family=family), **arguments)

    return build, tiny.token_rows(COUNT, seed=1, family=family)


def sft_case(**options):
    def build(folder, **arguments):
        return sft_trainer(folder, model=tiny.model(lora=True), **options, **arguments)

    return build, tiny.chat_rows(COUNT)


BATCHED = {
    "llama": family_case("llama"),
    "opt, which flattens its tokens": family_case("opt"),
    "gpt2": family_case("gpt2"),
    "sft": sft_case(),
    "sft, padding-free": sft_case(padding_free=True, max_length=None),
    "dpo on pairs": (dpo_trainer, tiny.preference_rows(COUNT)),
    "dpo on chats": (dpo_trainer, tiny.chat_rows(COUNT)),
}


@pytest.mark.parametrize("case", BATCHED)
def test_batched_passes_equal_the_loop(tmp_path, case):
    build, rows = BATCHED[case]
    looped, loop_passes = estimate(partial(build, tmp_path), rows, batch_size=1)
    batched, passes = estimate(partial(build, tmp_path), rows, batch_size=5)
    assert looped.count_nonzero() > 0.9 * len(looped)
    torch.testing.assert_close(batched, looped, rtol=1e-3, atol=1e-6 * float(looped.max()))
    if case != "dpo on pairs" or has(trl="0.29"):  # an older DPO's pairs fall back to the loop
        assert (loop_passes, passes) in [(COUNT, 3 + 2), (COUNT, 3 + 3)]  # three to calibrate


@pytest.mark.parametrize("family", ["bert", "t5", "moe"])
def test_other_kinds_of_model_give_the_loops_values(tmp_path, family):
    build, rows = family_case(family)

    def squares(batch_size):
        built = build(tmp_path, per_device_eval_batch_size=batch_size)
        return at_setup(built, lambda h: h.squared_gradients(h.side_data(rows), h.weights.names, per_row=True))

    looped = squares(1)
    assert any(values.any() for values in looped.values())
    torch.testing.assert_close(squares(5), looped, rtol=1e-3, atol=1e-6)


def test_a_users_loss_that_couples_rows_is_taken_row_by_row(tmp_path):
    class Squared(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) ** 2

    build = partial(trainer, tmp_path, model=tiny.model(lora=True), cls=Squared)
    assert estimate(build, tiny.token_rows(COUNT), batch_size=5)[1] == COUNT
