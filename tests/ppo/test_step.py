"""One update: its maths, its side inputs, and the faults of the old code that it leaves behind."""

import copy
import math

import numpy as np
import pytest
import torch
from transformers import DataCollatorWithPadding, T5ForConditionalGeneration

from tests import tiny

from . import kit
from .oracle import Oracle, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def with_masks(batch):
    return batch | {"response_masks": [torch.arange(len(response)) % 3 != 2 for response in batch["responses"]]}


def assert_matches_oracle(model, change=lambda batch: batch, **settings):
    twin, reference, start = copy.deepcopy(model), copy.deepcopy(model), kit.weights(model)
    built = kit.trainer(model, sgd=True, **settings)
    oracle = Oracle(twin, reference, built.config)
    for step in range(3):
        batch = change(kit.samples(step))
        stats = built.step(**batch, token_inputs=kit.token_inputs(batch) if built.config.token_input_padding else None)
        assert stats["objective/kl"] == pytest.approx(oracle.step([batch]), abs=1e-4)
    assert (kit.weights(model) - kit.weights(twin)).abs().max() < 2e-6
    assert (kit.weights(model) - start).abs().max() > 1e-3
    return oracle


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ("bert", "t5")])
def test_every_family_matches_the_plain_loop_with_its_dropout_off(family):
    assert_matches_oracle(kit.policy(family, dropout=0.3).train())


@pytest.mark.parametrize(
    "settings",
    [
        {"use_score_scaling": True},
        {"use_critic": False},
        {"use_score_scaling": True, "use_score_norm": True},
        {"score_scaling": "batch", "use_score_norm": True},
        {"max_grad_norm": 0.2},
        {"whiten_rewards": True},
        {"temperature": 0.7},
        {"mini_batch_size": 1, "gradient_accumulation_steps": 4},
    ],
    ids=str,
)
def test_options_that_the_old_code_broke_or_lacked_match_the_plain_loop(settings):
    assert_matches_oracle(kit.policy(), with_masks, **settings)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("collated", [False, True])
def test_the_padding_side_shifts_no_position(side, collated):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8) if collated else None
    assert_matches_oracle(kit.policy("gpt2"), tokenizer=tokenizer, training_data_collator=collator)
    settings = {"tokenizer": tokenizer, "training_data_collator": collator, "token_input_padding": kit.FILLERS}
    assert_matches_oracle(kit.policy(base=kit.measured()), **settings)


def test_a_compiled_model_matches_the_plain_loop():
    assert_matches_oracle(kit.policy("gpt2"), accelerator_kwargs={"dynamo_backend": "eager"})


def test_an_encoder_decoder_gets_each_half_of_a_side_input():
    class Split(T5ForConditionalGeneration):
        def forward(self, input_ids, decoder_input_ids, marks, decoder_marks, **kwargs):
            seen.append(torch.equal(marks, input_ids * 2) and torch.equal(decoder_marks, decoder_input_ids * 2))
            return super().forward(input_ids, decoder_input_ids=decoder_input_ids, **kwargs)

    seen, batch = [], kit.samples()
    built = kit.trainer(kit.policy(base=Split(tiny.model("t5").config)), token_input_padding={"marks": 2 * tiny.PAD})
    marks = [2 * torch.cat(pair) for pair in zip(batch["queries"], batch["responses"], strict=True)]
    built.step(**batch, token_inputs={"marks": marks})
    assert seen == [True] * 7


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "t5"])
@pytest.mark.parametrize(("lora", "reentrant"), [(False, False), (True, True)])
def test_checkpointing_recomputes_and_changes_nothing(family, lora, reentrant):
    def run(checkpointed):
        model, calls = kit.policy(family, lora=lora, dropout=0.3), []
        if checkpointed and reentrant:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        built = kit.trainer(model, sgd=True, gradient_checkpointing=checkpointed and not reentrant)
        attention = next(module for module in model.modules() if type(module).__name__.endswith("Attention"))
        attention.register_forward_pre_hook(lambda *_: calls.append(1))
        return kit.stepped(built), len(calls)

    (plain, plain_calls), (recomputed, calls) = run(False), run(True)
    assert (plain - recomputed).abs().max() < 1e-6
    assert calls > plain_calls


@pytest.mark.parametrize("scaling", ["running", "batch"])
def test_equal_scores_are_not_divided_by_epsilon(scaling):
    built = kit.trainer(use_score_scaling=True, score_scaling=scaling)
    for _ in range(2):
        assert built.step(**kit.samples() | {"scores": [0.1] * 4})["ppo/mean_scores"] == pytest.approx(0.1)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_skipped_mini_batch_adds_nothing_to_its_window():
    oracle = assert_matches_oracle(kit.policy(), mini_batch_size=1, gradient_accumulation_steps=2, ratio_threshold=1.01)
    skipped = np.reshape(oracle.ratios, (-1, 2)) > 1.01
    assert {(False, True), (True, False)} <= set(map(tuple, skipped.tolist()))


def test_an_infinite_ratio_is_skipped_and_adam_does_not_step():
    model = kit.policy()
    built = kit.trainer(model)
    kit.stepped(built, steps=1)
    built.config.ppo_epochs = 1

    def spoil_the_old_probabilities(head, args, logits):
        return (
            logits if torch.is_grad_enabled() else logits.index_fill(-1, torch.arange(40, device=logits.device), -500.0)
        )

    model.pretrained_model.lm_head.register_forward_hook(spoil_the_old_probabilities)
    with pytest.warns(UserWarning, match="mean ratio is inf"):
        stats = built.step(**kit.samples())
    assert stats["ppo/policy/skipped"] == 0.5  # a step's first mini-batch has a ratio of 1
    assert kit.weights(model).isfinite().all()
    assert {int(state["step"]) for state in built.optimizer.state.values()} == {4 + 1}


def test_masked_tokens_add_no_loss_and_a_masked_last_token_keeps_the_reward():
    batch = kit.samples()
    longer = [torch.cat([response, torch.tensor([9, 9])]) for response in batch["responses"]]
    masks = [torch.arange(len(response)) < len(response) - 2 for response in longer]
    plain = kit.stepped(kit.trainer(sgd=True), steps=1)
    assert (kit.stepped(kit.trainer(sgd=True), 1, responses=longer, response_masks=masks) - plain).abs().max() < 1e-6
    assert (kit.stepped(kit.trainer(sgd=True), 1, responses=longer) - plain).abs().max() > 1e-3


@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS])
def test_padding_after_eos_is_not_trained_on(pad):
    def run(tail):
        responses = [torch.cat([response, torch.tensor(tail)]) for response in kit.samples()["responses"]]
        return kit.stepped(kit.trainer(sgd=True), steps=1, responses=responses)

    assert (run([tiny.EOS, pad, pad]) - run([tiny.EOS])).abs().max() < 1e-6
    assert (run([tiny.EOS, 9]) - run([tiny.EOS])).abs().max() > 1e-4


def test_an_encoder_decoder_trains_the_first_token_of_a_response():
    model, query, responses = kit.policy("t5").eval(), torch.tensor([5, 6]), torch.tensor([[0, 7], [0, 8]])
    model, query, responses = model.to(tiny.DEVICE), query.to(tiny.DEVICE), responses.to(tiny.DEVICE)

    def odds():
        logits = model(query[None], decoder_input_ids=responses[:1, :1])[0][0, 0]
        return logits[7] - logits[8]

    before = odds()
    kit.trainer(model, batch_size=2).step([query] * 2, responses, [5.0, -5.0])
    assert odds() > before + 0.05


def test_an_empty_response_is_named_and_left_out():
    def emptied(batch):
        batch["responses"][1] = torch.tensor([], dtype=torch.long)
        return batch

    with pytest.warns(UserWarning, match=r"samples \[1\] have no token"):
        assert_matches_oracle(kit.policy(), emptied)


@pytest.mark.filterwarnings("ignore:The responses of samples")
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "t5"])
@pytest.mark.parametrize("lengths", [[1], [4], [0, 1], [0, 0, 1, 3]], ids=str)
def test_the_smallest_batches_train_without_nan(family, lengths):
    model = kit.policy(family)
    start = kit.weights(model.pretrained_model)
    built = kit.trainer(model, batch_size=len(lengths), mini_batch_size=1, use_score_scaling=True, whiten_rewards=True)
    responses = [torch.arange(5, 5 + length + 2 * (family == "t5" and length > 0)) for length in lengths]
    stats = built.step([torch.tensor([7])] * len(lengths), responses, [1.0] * len(lengths))
    assert all(np.isfinite(value).all() for value in stats.values())
    assert 0 < (kit.weights(model.pretrained_model) - start).abs().max() < 1
    assert stats["ppo/loss/policy"] != 0


def test_rewarding_one_token_raises_its_probability():
    model, query = kit.policy(vocab_size=8), torch.tensor([5, 6])
    built = kit.trainer(model, batch_size=8, mini_batch_size=8, ppo_epochs=1, init_kl_coef=0.01)

    def probability():
        return tokens_of(model, query, torch.tensor([7]))[0].exp().item()

    before = probability()
    for _ in range(30):
        responses = built.generate([query] * 8, batch_size=8, return_prompt=False, do_sample=True, max_new_tokens=2)
        built.step([query] * 8, responses, [(response == 7).sum() for response in responses])
    assert before < 0.25 < 0.5 < probability()


def test_both_kl_estimates_agree_with_the_exact_one_on_five_tokens():
    model, reference = (kit.policy(vocab_size=5, seed=seed, initializer_range=0.2) for seed in (0, 1))
    query, count = torch.tensor([3, 4]), 3000
    with torch.no_grad():
        p, q = (each.eval()(query[None])[0][0, -1].softmax(-1) for each in (model, reference))
    exact = float((p * (p / q).log()).sum())
    settings = {"ref_model": reference, "batch_size": count, "mini_batch_size": count, "ppo_epochs": 1}
    built = kit.trainer(model, learning_rate=0, **settings)
    responses = built.generate(query, do_sample=True, max_new_tokens=1, num_return_sequences=count, return_prompt=False)
    batch = [query] * count, responses, torch.zeros(count)
    stats = built.step(*batch)
    assert exact > 0.1
    assert stats["objective/kl"] == pytest.approx(exact, rel=0.15)
    assert stats["objective/kl_nonnegative"] == pytest.approx(exact, rel=0.15)
    assert kit.trainer(model, kl_penalty="full", **settings).step(*batch)["objective/kl"] == pytest.approx(exact, 1e-4)


def test_a_token_that_the_model_rules_out_leaves_the_statistics_finite():
    model = kit.policy()
    model.pretrained_model.lm_head.register_forward_hook(
        lambda *call: call[2].index_fill(-1, torch.tensor(3, device=tiny.DEVICE), -math.inf)
    )
    built = kit.trainer(model, kl_penalty="full")
    assert kit.stepped(built).isfinite().all()
    assert all(np.isfinite(value).all() for value in built.step(**kit.samples()).values())


def test_bf16_autocast_stays_near_fp32():
    mixed = kit.stepped(kit.trainer(sgd=True, accelerator_kwargs={"mixed_precision": "bf16"}), steps=1)
    assert 0 < (mixed - kit.stepped(kit.trainer(sgd=True), steps=1)).abs().max() < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_model_in_half_precision_gets_the_update_that_it_would_in_fp32(dtype, own_optimizer):
    def stepped(base):
        model = kit.policy(base=base)
        given = {"optimizer": torch.optim.Adam(model.parameters(), lr=1e-5)} if own_optimizer else {}
        return kit.stepped(kit.trainer(model, learning_rate=1e-5, **given), steps=1)

    assert torch.equal(stepped(tiny.model().to(dtype)), stepped(tiny.model().to(dtype).float()))


def test_the_base_under_a_half_precision_adapter_stays_as_small_as_it_is():
    model = kit.policy(base=tiny.model(lora=True).bfloat16())
    kit.stepped(kit.trainer(model), steps=1)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
