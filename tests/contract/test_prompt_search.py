"""StablePrompt's agent, loaded by its name on two real processes under ZeRO-3."""

import pytest
from accelerate import DeepSpeedPlugin
from peft import LoraConfig
from torch.nn.modules.module import register_module_module_registration_hook

from hfplugins import StablePromptConfig, StablePromptTrainer
from hfplugins.distributed import ranks
from hfplugins.distributed.parameters import is_partitioned
from hfplugins.ppo.models import ModelWithValueHead
from tests import tiny
from tests.prompt_search import kit

from .harness import backends, ppo
from .harness.case import Case
from .harness.launch import Job
from .harness.runs import difference


def search(case, name, flag, init):
    """Whether the agent was in shards when it got its value head, its prompts, and its weights."""
    backends.reset()
    config = ppo.options(case)["deepspeed_plugin"].deepspeed_config
    options = {"accelerator_kwargs": {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=flag)}}
    small = {"max_steps": 2, "max_prompt_tokens": 4, "min_prompt_chars": 0, "rows_per_step": 3, "prompts_per_step": 2}
    args = StablePromptConfig(meta_prompt="Go.", learning_rate=1e-2, check_every=None, ppo_kwargs=options, **small)
    adapter, in_shards = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=init), []

    def look(parent, attribute, child):
        if isinstance(parent, ModelWithValueHead) and attribute == "pretrained_model":
            in_shards.append(is_partitioned(child))

    with register_module_module_registration_hook(look):
        built = StablePromptTrainer(name, None, args, kit.rows(0, 24), kit.rows(24, 32), peft_config=adapter)
    start = backends.gather_weights(built.model)
    built.train()
    weights = backends.gather_weights(built.model)
    assert difference(weights, start) > 1e-3
    return in_shards, built.prompts, weights


def with_and_without_the_flag(case, folder, init):
    ppo.options(case)
    if ranks.rank() == 0:
        tiny.save_model(folder / "agent")
    ranks.barrier()
    return [search(case, str(folder / "agent"), flag, init) for flag in (True, False)]


@pytest.mark.parametrize(
    "job", [Job(with_and_without_the_flag, Case(backend="zero3"), (init,)) for init in (True, "pissa")], ids=str
)
def test_the_agent_is_loaded_in_shards_if_the_flag_says_so_and_learns_the_same(job, launched):
    for (in_shards, prompts, weights), (unflagged, expected_prompts, expected) in launched(job):
        assert (in_shards, unflagged) == ([True], [False])
        assert prompts == expected_prompts
        assert difference(weights, expected) < 1e-5
