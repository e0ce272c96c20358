"""A mistake is named before any weight changes."""

import math

import pytest
import torch
from transformers import LlamaForCausalLM

from hfplugins import LisaCallback, UsageError
from hfplugins.ppo import LengthSampler, PPOConfig
from tests import tiny

from . import kit

T = torch.tensor


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("scores", math.nan, "the score is nan"),
        ("scores", T(-math.inf), "the score is -inf"),
        ("scores", 1e30, "must be finite, and below"),
        ("scores", T([1.0, 2.0]), "must be one number"),
        ("scores", None, "got NoneType"),
        ("queries", T([], dtype=torch.long), "the query is empty"),
        ("queries", T([[5, 6]]), r"one dimension; its shape is \(1, 2\)"),
        ("queries", "some text", "got str"),
        ("responses", T(5), "squeeze"),
        ("responses", T([5.0]), "must hold token ids"),
        ("responses", T([5, 999]), "the id 999"),
        ("responses", T([5, -100]), "the id -100"),
        ("responses", T([5] * 300), "`max_length` is 256"),
        ("response_masks", T([1]), r"its mask has the shape \(1,\)"),
        ("response_masks", lambda mask: mask * 0.5, "only 0 and 1"),
        ("values", T([1, 2]), r"`values` has the shape \(2,\)"),
        ("values", lambda values: values.float(), "`values` has .*float32.* per token"),
        ("features", lambda features: features[:, :1], "`features` has .* per token"),
        ("features", lambda features: features.index_fill(0, T(1), math.nan), "`features` is not finite at token 1"),
    ],
)
def test_a_bad_sample_is_named(argument, value, message):
    built = kit.trainer(kit.policy(base=kit.measured()), token_input_padding=kit.FILLERS)
    before, batch = kit.weights(built.model), kit.samples()
    batch["response_masks"] = [torch.ones(len(response)) for response in batch["responses"]]
    streams = kit.token_inputs(batch)
    column = (batch | streams)[argument]
    column[2] = value(column[2]) if callable(value) else value
    with pytest.raises(UsageError, match=f"^Sample 2: .*{message}"):
        built.step(**batch, token_inputs=streams)
    assert torch.equal(kit.weights(built.model), before)
    assert (built.state.global_step, built._learner.moments.count) == (0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": [1.0] * 3}, "`scores` has 3 entries, and `batch_size` is 4"),
        ({"scores": T(1.0)}, "`scores` must be a list"),
        ({"response_masks": [T([1])]}, "`response_masks` has 1 entries"),
        ({"responses": [T([], dtype=torch.long)] * 4}, "No response has a token"),
        ({"token_inputs": {"values": [T([1])] * 4}}, "`values`, which is not declared"),
    ],
)
def test_a_bad_batch_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        kit.trainer().step(**kit.samples() | changes)


def test_a_declared_side_input_must_be_given_and_must_reach_the_model():
    class Strict(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask):
            raise AssertionError

    with pytest.raises(UsageError, match="declares `values`, but"):
        kit.trainer(kit.policy(base=kit.measured()), token_input_padding=kit.FILLERS).step(**kit.samples())
    with pytest.raises(UsageError, match=r"`Strict\.forward` to take `values`"):
        kit.trainer(kit.policy(base=Strict(tiny.model().config)), token_input_padding={"values": 0})
    with pytest.warns(UserWarning, match="names `valeus`. It may be ignored"):
        kit.trainer(token_input_padding={"valeus": 0})


def test_a_model_that_overflows_on_a_sample_names_it_and_keeps_its_weights():
    model, batch = kit.policy("opt"), kit.samples()
    built = kit.trainer(model)
    batch["queries"][3] = T([77])
    before = kit.weights(model)
    model.pretrained_model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: output.masked_fill(args[0][..., None] == 77, math.inf)
    )
    with pytest.raises(UsageError, match="Sample 3: the policy's log-probability is nan"):
        built.step(**batch)
    assert torch.equal(kit.weights(model), before)


def test_a_run_that_diverges_stops_with_finite_weights():
    model = kit.policy()
    with pytest.raises(FloatingPointError, match="Lower `learning_rate`"):
        kit.stepped(kit.trainer(model, learning_rate=1e30))
    assert kit.weights(model).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 16}, r"multiple of `mini_batch_size` \(128\)"),
        ({"ppo_epochs": 0}, "`ppo_epochs` must be a whole number"),
        ({"learning_rate": "1e-5"}, "`learning_rate` must be a finite number"),
        ({"temperature": 0}, "`temperature` must be above 0"),
        ({"max_grad_norm": 0}, "`max_grad_norm` must be above 0"),
        ({"gamma": 1.5}, "1 or less"),
        ({"kl_penalty": "k3"}, "`kl_penalty` must be"),
        ({"save_steps": 5}, "needs an `output_dir`"),
        ({"push_to_hub_if_best_kwargs": {"private": True}}, "needs a `repo_id`"),
        ({"token_input_padding": ["values"]}, "must map"),
        ({"token_input_padding": {"labels": 0}}, "which the trainer supplies"),
        ({"token_input_padding": {"values": math.nan}}, "filler of `values`"),
    ],
)
def test_a_bad_config_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        PPOConfig(**settings)


def test_the_config_derives_what_the_old_one_did():
    with pytest.warns(FutureWarning, match="forward_batch_size"):
        config = kit.trainer(forward_batch_size=1, gradient_accumulation_steps=2, steps=9).config
    derived = ("mini_batch_size", "backward_batch_size", "global_batch_size", "world_size", "total_ppo_epochs")
    assert [config.to_dict()[name] for name in derived] == [1, 2, 4, 1, 3]
    assert "secret" not in str(PPOConfig(push_to_hub_if_best_kwargs={"repo_id": "a/b", "token": "secret"}).to_dict())


def stray_optimizer():
    return torch.optim.SGD(kit.policy().parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kit.trainer(tiny.model()), "needs a value head"),
        (lambda: kit.trainer(tokenizer=None), "`tokenizer` must be"),
        (lambda: kit.trainer(kit.policy(base=tiny.model().requires_grad_(False))), "Only the value head"),
        (lambda: kit.trainer(optimizer=stray_optimizer()), "holds none of the policy's"),
        (lambda: kit.trainer(lr_scheduler=torch.optim.lr_scheduler.StepLR(stray_optimizer(), 1)), "change nothing"),
        (lambda: kit.trainer(model := kit.policy(), ref_model=model), "shares weights"),
        (lambda: kit.trainer(ref_model=kit.policy(vocab_size=300)), "different sizes"),
        (lambda: kit.trainer(ref_model=tiny.model()), "`ref_model` must be"),
        (lambda: kit.trainer(num_shared_layers=2), "no layer of that number"),
        (lambda: kit.trainer(dataset=kit.PROMPTS[:3]), "has 3 rows, and one step takes 4"),
        (lambda: kit.trainer(dataset=iter(kit.PROMPTS)), "`dataset` must be"),
        (lambda: kit.trainer(log_with="wandbb"), "not an installed tracker"),
        (lambda: kit.trainer(log_with="tensorboard"), "needs a folder"),
        (lambda: kit.trainer(callbacks=[LisaCallback(tiny.token_rows(2))]), "cannot run under `PPOTrainer`"),
        (lambda: kit.trainer(reward_funcs=lambda text: 1.0), "must take keywords"),
        (lambda: kit.trainer(reward_funcs=tiny.model("bert")), "with one output"),
        (lambda: LengthSampler(4, 4), "never drawn"),
    ],
)
def test_a_trainer_that_could_not_work_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_fsdp_is_refused_and_not_run_as_something_else(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UsageError, match="use ZeRO-3"):
        kit.trainer()


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    built = kit.trainer(model := kit.policy())
    model.pretrained_model.lm_head.weight.register_hook(lambda gradient: gradient / 0)
    with pytest.raises(FloatingPointError, match=r"gradient of pretrained_model\.lm_head\.weight"):
        kit.stepped(built)
    assert torch.equal(kit.weights(model), kit.weights(kit.policy()))


def test_an_optimizer_without_the_value_head_gets_a_warning():
    model = kit.policy()
    with pytest.warns(UserWarning, match="does not hold the value head"):
        kit.trainer(model, optimizer=torch.optim.SGD(model.pretrained_model.parameters(), lr=0.1))
