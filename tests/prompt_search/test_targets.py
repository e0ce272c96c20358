import math
from statistics import fmean

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hfplugins import StablePromptConfig, UsageError
from hfplugins.lm.batching import PACKABLE
from hfplugins.prompt_search.local_target import LocalTarget
from hfplugins.prompt_search.metrics import match_option
from hfplugins.prompt_search.race import reward
from hfplugins.prompt_search.search import rewriting_reward
from hfplugins.prompt_search.served_target import ServedTarget
from hfplugins.prompt_search.task import Example
from tests import tiny

TEXTS = [f"{prompt}\n{text}:" for prompt in ("Say which.", "Pick") for text in ("a cat", "a calm dog", "ox")]
OPTIONS = [("yes", "no", "yet not"), ("a", "b")] * 3


def plain_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    return tokenizer


@torch.no_grad()
def alone(model, text, option):
    context, answer = (torch.tensor([tiny.tokenizer().encode(each)]) for each in (text, option))
    if model.config.is_encoder_decoder:
        return -model(context, labels=answer).loss * answer.size(1)
    logits = model(torch.cat([context, answer], 1)).logits[0, context.size(1) - 1 : -1]
    return logits.log_softmax(-1).gather(1, answer.T).sum()


def assert_scores_as_alone(model):
    scores = LocalTarget(model, plain_tokenizer(), StablePromptConfig(target_batch_size=4)).log_probabilities(
        TEXTS, OPTIONS
    )
    expected = [alone(model.eval(), text, option) for text, own in zip(TEXTS, OPTIONS, strict=True) for option in own]
    torch.testing.assert_close(torch.cat(scores), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("model_type", sorted(PACKABLE))
def test_rows_that_share_a_prompt_score_as_they_do_alone(model_type, attention, monkeypatch):
    monkeypatch.setattr("hfplugins.lm.logprobs._TREE_TOKENS", 40)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 16, "num_experts": 8}
    sizes |= {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "initializer_range": 0.2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes), attn_implementation=attention)
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    assert_scores_as_alone(model)
    assert shapes[0][0] == 1 and shapes[0][1] >= 40


@pytest.mark.parametrize("family", ["opt", "mistral", "gemma", "t5"])
def test_other_models_and_short_windows_score_as_they_do_alone(family):
    assert_scores_as_alone(tiny.model(family))


def test_an_option_that_begins_another_is_scored_with_the_end_of_the_answer():
    model = tiny.model()
    (scores,) = LocalTarget(model, plain_tokenizer(), StablePromptConfig()).log_probabilities(["A:"], [("ok", "okay")])
    torch.testing.assert_close(scores, torch.stack([alone(model, "A:", each) for each in ("ok\n", "okay\n")]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_batched_answers_are_each_texts_own_greedy_ones(family):
    model, tokenizer = tiny.model(family).eval(), plain_tokenizer()
    answers = LocalTarget(model, tokenizer, StablePromptConfig(max_answer_tokens=3)).answers(TEXTS)
    rows = [model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=3)[0, -3:] for text in TEXTS]
    assert answers == tokenizer.batch_decode(rows, skip_special_tokens=True)


def test_rewards_follow_the_formulas_inside_the_targets_chat_template():
    model, config, options = tiny.model(), StablePromptConfig(), ("a", "b", "c")
    outcomes = LocalTarget(model, tiny.tokenizer(), config).score([("{Go}", Example("x", (o,), options)) for o in "ab"])
    text = "<user>{Go}\nInput : x\nOutput : <eos><assistant>"
    a, b, c = torch.stack([alone(model, text, option) for option in options]).softmax(0).tolist()
    accuracy, margin = (c < max(a, b)) / 2, (a - max(b, c) + b - max(a, c)) / 2
    assert fmean(reward("classification", each) for each in outcomes) == pytest.approx(30 * accuracy + 0.01 * margin)
    assert fmean(reward("multiple_choice", each) for each in outcomes) == pytest.approx(3 * accuracy + 0.05 * margin)
    assert rewriting_reward(outcomes[0]) == pytest.approx(10 * (a > max(b, c)) + math.log(a), abs=1e-5)


@pytest.mark.parametrize(("family", "end"), [("llama", "\n"), ("t5", "")])
def test_a_wrong_free_answer_earns_the_likelihood_of_the_likeliest_right_one(family, end):
    model, config, row = (
        tiny.model(family).eval(),
        StablePromptConfig(template="{prompt}{input}"),
        Example(":", ("ab", "c")),
    )
    target = LocalTarget(model, plain_tokenizer(), config)
    (dense,), (plain,) = (target.score([("Go", row)], in_race=each) for each in (True, False))
    expected = max((alone(model, "Go:", each + end) / len(each + end)).exp() for each in row.answers)
    assert (dense.score, reward("generation", plain)) == (0, 0)
    assert reward("generation", dense) == pytest.approx(float(expected), rel=1e-4)


def test_in_a_chat_an_answer_ends_with_the_templates_token_and_not_the_tokenizers():
    model, tokenizer = tiny.model().eval(), tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("<eos>", "<pad>\n")
    found = LocalTarget(model, tokenizer, StablePromptConfig()).likelihoods(["Go"], [["a"]])
    assert found == pytest.approx([float((alone(model, "<user>Go<pad>\n<assistant>", "a<pad>") / 2).exp())], rel=1e-4)


def test_a_served_answer_that_names_no_class_is_wrong_and_counted():
    config, row = StablePromptConfig(), Example("x", ("good",), ("good", "good enough", "bad"))
    target = ServedTarget(lambda texts: [text.partition("\n")[0] for text in texts], config)
    outcomes = target.score([(prompt, row) for prompt in ("Good.", "good enough", "Not bad; good", "goods")])
    assert [(each.score, each.unmatched) for each in outcomes] == [(1, False), (0, False), (0, False), (0, True)]


@pytest.mark.parametrize(("answer", "choice"), [("It is a B.", 1), ("a", 0), ("(A) is right", 0), ("a cat", None)])
def test_the_class_a_is_not_the_article(answer, choice):
    assert match_option(answer, ("A", "B")) == choice


@pytest.mark.parametrize("result", ["A", ["A", "B"], [{"text": "A"}]])
def test_a_target_that_returns_something_else_is_not_retried(result):
    with pytest.raises(UsageError, match="The target must"):
        ServedTarget(lambda texts: result, StablePromptConfig()).answers(["a"], ["a"])
