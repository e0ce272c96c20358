"""What each rank does in the distributed tests of PPO."""

import warnings

import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForSequenceClassification
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from hfplugins import UsageError
from hfplugins.distributed import ranks
from hfplugins.distributed.engine import join_processes
from tests import tiny
from tests.ppo import kit

from . import backends

# name: the config's fields. The oracle shows that a test's threshold lies between the two ranks' values.
VARIANTS = {
    "plain": {},
    "everything": {
        "mini_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3,
        "use_score_scaling": True,
        "use_score_norm": True,
        "whiten_rewards": True,
    },
    "side_inputs": {"token_input_padding": kit.FILLERS},
    "initial": {"reference": "initial"},
    "checkpointed": {"gradient_checkpointing": True},
    "skips": {"mini_batch_size": 1, "gradient_accumulation_steps": 2, "ratio_threshold": 1.03},
    "stops": {"early_stopping": True, "target_kl": 0.01, "ppo_epochs": 4},
}
STEPS = 3


def policy(case, variant="plain"):
    if variant == "side_inputs":
        return kit.policy(base=kit.measured())
    return kit.policy(case.family, lora=case.lora, tie_word_embeddings=case.tied)


def batch(step, rank):
    samples = kit.samples(seed=10 * step + rank)
    if rank == 1:  # the ranks' mini-batches differ in every way
        samples["responses"] = [torch.cat([response, response]) for response in samples["responses"]]
    return samples


def options(case):
    """`accelerator_kwargs` for the case's back end."""
    AcceleratorState._reset_state(reset_partial_state=True)
    join_processes()
    precision = {"mixed_precision": "bf16"} if case.precision == "bf16" else {}
    config = backends.training_arguments(case).get("deepspeed")
    return precision | ({"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)} if config else {})


def detect_backend(built):
    if isinstance(built.model, DistributedDataParallel):
        return "ddp"
    stage = int(built.model.zero_optimization_stage())
    for model in filter(None, (built.model, built.ref_model)):
        assert stage < 3 or all(p.ds_tensor.numel() < p.ds_numel or p.ds_numel == 1 for p in model.parameters())
    return f"zero{stage}" + "_offload" * built.model.zero_cpu_offload()


def fixed_rollouts(case, folder, variant):
    accelerator_kwargs, model = options(case), policy(case, variant)
    built = kit.trainer(model, sgd=True, accelerator_kwargs=accelerator_kwargs, **VARIANTS[variant])
    kls = []
    for step in range(STEPS):
        own = batch(step, ranks.rank())
        stats = built.step(**own, token_inputs=kit.token_inputs(own) if variant == "side_inputs" else None)
        kls.append(stats["objective/kl"])
    return detect_backend(built), backends.gather_weights(model), kls, built.kl_ctl.value


def partitioned_at_load(case, folder):
    """Policy, reference and reward model, all loaded while ZeRO-3 partitions whatever is built."""
    accelerator_kwargs = options(case)
    policy(case).save_pretrained(folder / "policy")
    AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).save_pretrained(folder / "judge")
    tiny.tokenizer().save_pretrained(folder / f"tokenizer{ranks.rank()}")
    if ranks.rank() == 0:
        tiny.tokenizer().save_pretrained(folder / "judge")
    ranks.barrier()
    partitioning = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    model = type(policy(case)).from_pretrained(folder / "policy")
    assert partitioning.is_zero3()
    assert hasattr(model.pretrained_model.lm_head.weight, "ds_id")
    built = kit.looping(model, sgd=True, accelerator_kwargs=accelerator_kwargs, reward_funcs=str(folder / "judge"))
    for step in range(STEPS):
        built.step(**batch(step, ranks.rank()))
    weights = backends.gather_weights(model)
    return weights, built.train().metrics


def uneven_generation(case, folder, gather):
    """Rank 0 is made to end at its first token, and rank 1 at its sixth."""
    accelerator_kwargs, model = options(case), policy(case)
    built = kit.trainer(model, accelerator_kwargs=accelerator_kwargs, ds3_gather_for_generation=gather)
    queries, end = [torch.tensor([5, 6, 7 + row]) for row in range(kit.BATCH)], 3 + 5 * ranks.rank()

    def allowed(row, tokens):
        return [tiny.EOS] if len(tokens) >= end else list(range(5, 40))

    settings = {"do_sample": True, "max_new_tokens": 9, "prefix_allowed_tokens_fn": allowed, "return_prompt": False}
    lengths = set()
    for _ in range(2):
        responses, others = built.generate(queries, batch_size=2, generate_ref_response=True, **settings)
        lengths |= set(map(len, responses + others))
        built.step(queries, responses, [float(row) for row in range(kit.BATCH)])
    return lengths, backends.gather_weights(model)


def one_bad_rank(case, folder):
    """What each rank is told of a NaN on rank 1. Then only rank 0 has responses, and the step must still pair up."""
    accelerator_kwargs, model = options(case), policy(case)
    built = kit.trainer(model, accelerator_kwargs=accelerator_kwargs)
    own = batch(0, ranks.rank())
    with pytest.raises(UsageError) as caught:
        built.step(**own | {"scores": [0.0, 0.0, float("nan") if ranks.rank() else 0.0, 0.0]})
    with warnings.catch_warnings(action="ignore"):
        built.step(**own | {"responses": [response[: 9 * (1 - ranks.rank())] for response in own["responses"]]})
    return str(caught.value), backends.gather_weights(model)


def broken_gradient(case, folder):
    """One rank's backward pass gives NaN, after a forward pass that was finite."""
    accelerator_kwargs, model = options(case), policy(case)
    built = kit.trainer(model, accelerator_kwargs=accelerator_kwargs)
    before = backends.gather_weights(model)

    def spoil(module, args, output):
        if output.requires_grad and ranks.rank() == 1:
            output.register_hook(lambda gradient: gradient * torch.nan)

    model.v_head.register_forward_hook(spoil)
    with pytest.raises(FloatingPointError, match="this update was not taken"):
        built.step(**batch(0, ranks.rank()))
    return detect_backend(built), before, backends.gather_weights(model)


def trained(case, folder, resume):
    """Four steps of `train()`, or the last two of them again. The reference moves at first, if it is a model."""
    accelerator_kwargs, model, numbers = options(case), policy(case), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    built = kit.looping(
        model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        reward_funcs=lambda number, **kwargs: numbers.append(number) or kit.odd_share(**kwargs),
        accelerator_kwargs=accelerator_kwargs,
        output_dir=str(folder / ("again" if resume else "first")),
        **{"max_steps": 4, "save_steps": 1, "use_score_scaling": True, "reference": "initial"},
    )
    for parameter in built.ref_model.parameters() if built.ref_model and not resume else ():
        getattr(parameter, "ds_tensor", parameter).data.mul_(1.1)
    built.train(folder / "first/checkpoint-1" if resume else None)
    if case.backend.startswith("zero3") or ranks.rank() == 0:  # as scripts of the time do
        built.save_pretrained(folder / "final")
    rates = [entry["ppo/learning_rate"] for entry in built.state.log_history]
    return detect_backend(built), backends.gather_weights(model), numbers, rates
