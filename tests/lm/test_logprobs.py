"""However pairs are batched, each has the log-probability that a plain pass over it alone gives."""

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hfplugins.lm.logprobs import batch_logprobs, sequence_logprobs, token_logprobs
from tests import tiny

GROUPS = [
    [([5, 6, 7], [8]), ([5, 6, 7], [9]), ([5, 6, 7], [9, 10, 11])],
    [([5], [12, 13])],
    [([20] * 9, [21, 22, 23, 24]), ([20] * 9, [21, 25])],
]
PAIRS = [pair for group in GROUPS for pair in group]


def without_position_ids():
    config = AutoConfig.for_model("bloom", vocab_size=tiny.VOCABULARY, hidden_size=16, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config)


CAUSAL = {
    "packed": tiny.model,
    "adapter": lambda: tiny.model(lora=True),
    "sliding window": lambda: tiny.model("mistral"),
    "learnt positions": lambda: tiny.model("opt"),
    "no position ids": without_position_ids,
    "soft prompt": lambda: get_peft_model(
        tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


def alone(model, context, continuation):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([context]), labels=torch.tensor([continuation])).logits[0]
    else:
        logits = model(torch.tensor([context + continuation])).logits[0, -len(continuation) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum()


@pytest.mark.parametrize("kind", [*CAUSAL, "t5"])
def test_a_pair_scores_as_it_does_alone_and_without_dropout(kind):
    model = (tiny.model("t5", dropout=0.5) if kind == "t5" else CAUSAL[kind]()).train()
    found = sequence_logprobs(model, PAIRS, batch_size=4)
    assert model.training
    torch.testing.assert_close(found, torch.stack([alone(model.eval(), *pair) for pair in PAIRS]))


@pytest.mark.parametrize("kind", CAUSAL)
def test_one_pass_gives_the_values_and_gradients_of_a_pass_for_each_pair(kind):
    model, passes = CAUSAL[kind]().eval(), []
    expected = torch.stack([alone(model, *pair) for pair in PAIRS])
    model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(1))
    found, weights = batch_logprobs(model, GROUPS), [each for each in model.parameters() if each.requires_grad]
    assert len(passes) == 1
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.sum(), weights) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_an_ignored_label_has_zero_and_half_precision_is_widened():
    logits = torch.tensor([[[0.0, 0.0], [1.0, 3.0]]], dtype=torch.bfloat16)
    expected = torch.tensor([[0.0, -torch.tensor(-2.0).exp().log1p()]])
    torch.testing.assert_close(token_logprobs(logits, torch.tensor([[-100, 1]])), expected)
