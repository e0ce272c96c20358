"""One script for both libraries: `library` is either `trl` 0.11.4 or `hfplugins.ppo`."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

FIXTURE = Path(__file__).parent / "fixture"
VOCABULARY, PAD, EOS = 24, 0, 1
BATCH = 4


@dataclass(frozen=True)
class Case:
    config: dict = field(default_factory=dict)
    model: str = "llama"
    steps: int = 3
    sgd: bool = False  # with a falling rate. Adam hides errors of scale.
    masks: bool = False
    equal_lengths: bool = False
    padding_side: str = "right"
    shared_layers: int | None = None


# Where the old code has a fault, a case stays clear of it: one clipped update, and no padding to whiten.
CASES = {
    "default": Case(),
    "sgd": Case(sgd=True),
    "abs": Case({"kl_penalty": "abs"}),
    "mse": Case({"kl_penalty": "mse", "adap_kl_ctrl": False}),
    "full": Case({"kl_penalty": "full"}, sgd=True),
    "accumulation": Case({"mini_batch_size": 1, "gradient_accumulation_steps": 2}, sgd=True),
    "discounts": Case({"gamma": 0.9, "lam": 0.5, "vf_coef": 0.7, "score_clip": 0.5}, sgd=True),
    "tight_clips": Case({"cliprange": 0.01, "cliprange_value": 0.01}),
    "early_stop": Case({"early_stopping": True, "target_kl": 1e-4, "ppo_epochs": 4}),
    "clipped_norm": Case({"max_grad_norm": 0.5, "ppo_epochs": 1, "mini_batch_size": BATCH}, steps=1, sgd=True),
    "whitened_rewards": Case({"whiten_rewards": True}, equal_lengths=True),
    "masks": Case(masks=True),
    "left_padding": Case(padding_side="left"),
    "shared_layers": Case(shared_layers=1),
    "gpt2": Case(model="gpt2", sgd=True),
    "lora": Case(model="lora"),
    "t5": Case(model="t5"),
    "t5_full_sgd": Case({"kl_penalty": "full"}, model="t5", sgd=True),
}


def load(library, name, **options):
    """The adapter's base is named relative to `FIXTURE`, which must be the working directory."""
    auto = "AutoModelForSeq2SeqLMWithValueHead" if name == "t5" else "AutoModelForCausalLMWithValueHead"
    return getattr(library, auto).from_pretrained(name, **options, **({"is_trainable": True} if name == "lora" else {}))


def samples(case, step):
    rng = random.Random(step)

    def tokens(least, most):
        length = most if case.equal_lengths else rng.randint(least, most)
        return torch.tensor([rng.randrange(2, VOCABULARY) for _ in range(length)])

    queries, responses = [tokens(1, 6) for _ in range(BATCH)], [tokens(3, 7) for _ in range(BATCH)]
    if case.model == "t5":
        responses = [torch.cat([torch.tensor([PAD]), response]) for response in responses]
    scores = [torch.tensor(rng.uniform(-1, 2)) for _ in range(BATCH)]
    masks = [torch.tensor([1, 1, *(rng.randrange(2) for _ in response[2:])]) for response in responses]
    return queries, responses, scores, masks if case.masks else None


def run(library, case):
    """The statistics of each step, and the model."""
    words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCABULARY)}, unk_token="2"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=str(PAD), eos_token=str(EOS), padding_side=case.padding_side
    )
    settings = {"batch_size": BATCH, "mini_batch_size": 2, "ppo_epochs": 2, "learning_rate": 3e-3, "horizon": 20}
    config = library.PPOConfig(**settings | case.config, accelerator_kwargs={"cpu": True})
    config.reference = "base"  # the only one that TRL 0.11 has for an adapter
    model, optimizer, schedule = load(library, case.model), None, None
    if case.sgd:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)
    trainer = library.PPOTrainer(config, model, None, tokenizer, None, optimizer, None, case.shared_layers, schedule)
    batches = [samples(case, step) for step in range(case.steps)]
    if case.model == "t5" and library.__name__ != "trl":  # TRL leaves out the first token after the start token
        batches = [(*batch[:3], [(torch.arange(len(each)) > 1).long() for each in batch[1]]) for batch in batches]
    stats = [trainer.step(*batch) for batch in batches]
    return [{k: np.asarray(v, np.float32) for k, v in each.items()} for each in stats], model


def weights(model):
    return np.concatenate([p.detach().numpy().ravel() for _, p in sorted(model.named_parameters())])


def outputs(model, name):
    tokens = torch.tensor([[3, 9, 4, 20]])
    with torch.no_grad():
        logits, _, values = model.eval()(tokens, **({"decoder_input_ids": tokens} if name == "t5" else {}))
    return torch.cat([logits.flatten(), values.flatten()]).numpy()
