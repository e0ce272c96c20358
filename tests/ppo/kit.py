"""Tiny PPO trainers and samples."""

import random
import warnings

import torch
from accelerate.state import AcceleratorState
from transformers import LlamaForCausalLM

from hfplugins.ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer
from tests import tiny

BATCH = 4
FILLERS = {"values": 7, "value_indicators": False, "features": -1.5}
PROMPTS = [{"prompt": row["prompt"], "number": index} for index, row in enumerate(tiny.text_rows(18))]
_CONSTRUCTOR = ("ref_model", "tokenizer", "dataset", "data_collator", "training_data_collator", "num_shared_layers")
_CONSTRUCTOR += ("optimizer", "lr_scheduler", "reward_funcs", "rollout_func", "callbacks")


def policy(family="llama", *, base=None, **options):
    base = tiny.model(family, **options) if base is None else base
    auto = AutoModelForSeq2SeqLMWithValueHead if base.config.is_encoder_decoder else AutoModelForCausalLMWithValueHead
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto.from_pretrained(base)


def trainer(model=None, *, sgd=False, **settings):
    """`settings` are fields of the config and arguments of the constructor."""
    AcceleratorState._reset_state(reset_partial_state=True)
    model = policy() if model is None else model
    arguments = {"tokenizer": tiny.tokenizer()} | {key: settings.pop(key) for key in _CONSTRUCTOR if key in settings}
    if sgd:
        arguments["optimizer"] = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    defaults = {"batch_size": BATCH, "mini_batch_size": 2, "ppo_epochs": 2, "learning_rate": 3e-3, "horizon": 20}
    defaults["reference"] = "base"
    return PPOTrainer(PPOConfig(**defaults | settings), model, **arguments)


def looping(model=None, **settings):
    """A trainer for `train()`."""
    defaults = {"dataset": PROMPTS, "reward_funcs": odd_share, "generation_kwargs": {"max_new_tokens": 5}}
    return trainer(model, **defaults | {"max_steps": 6} | settings)


def odd_share(completion_ids, **kwargs):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def samples(seed=0, count=BATCH):
    """Keywords for `step`, with unequal lengths."""
    rng = random.Random(seed)

    def rows(least, most):
        return [torch.tensor([rng.randrange(5, 40) for _ in range(rng.randint(least, most))]) for _ in range(count)]

    return {"queries": rows(1, 9), "responses": rows(3, 8), "scores": [rng.uniform(-1, 2) for _ in range(count)]}


def weights(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])


def stepped(built, steps=2, **changes):
    """The weights after some steps on `samples`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The KL estimate")  # these responses were not sampled
        for step in range(steps):
            batch = samples(step) | changes
            built.step(**batch, token_inputs=token_inputs(batch) if built.config.token_input_padding else None)
    return weights(built.model)


def streams(tokens):
    """Side inputs that are a known function of their tokens."""
    return {"values": tokens % 5, "value_indicators": tokens % 2 == 0, "features": torch.stack([tokens / 9] * 2, -1)}


def token_inputs(batch):
    own = [streams(torch.cat(pair)) for pair in zip(batch["queries"], batch["responses"], strict=True)]
    return {name: [each[name] for each in own] for name in FILLERS}


class Measured(LlamaForCausalLM):
    """Adds its side inputs to the embeddings, and fails if one has come apart from its token."""

    def __init__(self, config):
        super().__init__(config)
        self.value_embedding = torch.nn.Embedding(8, config.hidden_size)

    def forward(self, input_ids, attention_mask, values, value_indicators, features, position_ids=None, **kwargs):
        real = attention_mask.bool()
        given = {"values": values, "value_indicators": value_indicators, "features": features}
        for name, expected in streams(input_ids).items():
            assert given[name].dtype == expected.dtype
            assert torch.equal(given[name][real], expected[real])
            assert (given[name][~real] == FILLERS[name]).all()
        extra = self.value_embedding(values) * value_indicators[..., None] + features[..., :1] / 50
        embeddings = self.model.embed_tokens(input_ids) + extra
        return super().forward(
            inputs_embeds=embeddings, attention_mask=attention_mask, position_ids=position_ids, **kwargs
        )


def measured():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Measured(tiny.model().config)
