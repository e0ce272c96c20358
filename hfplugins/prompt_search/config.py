"""`StablePromptConfig`, and what follows from its fields."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import UsageError, check_choice, check_count, check_flag, check_number
from ..ppo.config import PPOConfig

MODEL_BATCH_SIZE = 16  # the default `target_batch_size` of a target that is a model
_SHARED_META_PROMPT = (
    "Someone was given one instruction and several inputs, and wrote these outputs.\n\n{examples}\n\n"
    "What was the instruction? State it in a sentence or two, so that it fits any such input."
)
_PER_INPUT_META_PROMPT = (
    "Here are an instruction and the input that it will be used on.\n\nInstruction: {prompt}\nInput: {input}\n\n"
    "Reword the instruction so that it is easy to follow for this input. Do not give the answer."
)
_COUNTS = ["max_steps", "num_demonstrations", "prompts_per_step", "rows_per_step", "max_prompt_tokens", "queue_size"]
_COUNTS += ["first_rows", "check_rows", "max_answer_tokens"]
_OPTIONAL_COUNTS = ("check_every", "patience", "max_target_calls", "target_batch_size")
_PAPERS_RATE, _ADAPTER_RATE = 1e-5, 1e-3  # at the first, some dozens of samples do not move an adapter
_TRAINING_FIELDS = ["per_input", "learning_rate", "frozen_baseline", "min_prompt_chars"]
_TRAINING_FIELDS += ["check_every", "check_rows", "threshold", "rollback", "patience"]
# The `ppo_kwargs` that a search also reads if it does not train.
_SAMPLING_KWARGS = {"temperature", "generation_kwargs", "max_length", "ds3_gather_for_generation", "accelerator_kwargs"}
_SAMPLING_KWARGS |= {"log_with", "exp_name", "task_name", "project_kwargs", "tracker_kwargs", "tracker_project_name"}
_PPO_FIELDS = ("max_steps", "seed", "output_dir", "save_steps", "save_total_limit")


@dataclass(kw_only=True)
class StablePromptConfig:
    """The settings of a search. `docs/methods/stableprompt.md` describes them."""

    output_dir: str | None = None
    seed: int = 0
    save_steps: int | None = None
    save_total_limit: int | None = None

    input_column: str = "input"
    output_column: str = "output"
    answers_column: str | None = "answers"
    options_column: str | None = "options"
    task: Literal["auto", "classification", "multiple_choice", "generation"] = "auto"
    verbalizers: dict[Any, str] | None = None
    metric: Any = "exact_match"
    template: str = "{prompt}\nInput : {input}\nOutput : "

    meta_prompt: str | None = None
    assistant_prefix: str = "Instruction:"
    seed_prompts: list[str] = field(default_factory=list)
    per_input: bool = False
    num_demonstrations: int = 5
    max_prompt_tokens: int = 100
    min_prompt_chars: int = 10

    max_steps: int = 100
    prompts_per_step: int = 4
    rows_per_step: int = 16
    first_rows: int = 2
    queue_size: int = 5

    train_agent: bool | None = None
    learning_rate: float | None = None
    ppo_kwargs: dict[str, Any] = field(default_factory=dict)
    frozen_baseline: bool = True

    check_every: int | None = 5
    check_rows: int = 32
    threshold: float = 0.05
    rollback: bool = True
    patience: int | None = 2

    max_answer_tokens: int = 32
    target_batch_size: int | None = None
    target_retries: int = 5
    max_target_calls: int | None = None

    def __post_init__(self) -> None:
        for name in (*_COUNTS, *(n for n in _OPTIONAL_COUNTS if getattr(self, n) is not None)):
            check_count(name, getattr(self, name))
        for name in ("min_prompt_chars", "target_retries"):
            check_count(name, getattr(self, name), least=0)
        if self.train_agent is not None:
            check_flag("train_agent", self.train_agent)
        for name in ("per_input", "frozen_baseline", "rollback"):
            check_flag(name, getattr(self, name))
        check_number("threshold", self.threshold)
        check_choice("task", self.task, "auto", "classification", "multiple_choice", "generation")
        if isinstance(self.seed_prompts, str) or not all(isinstance(p, str) and p.strip() for p in self.seed_prompts):
            raise UsageError("`seed_prompts` must be a list of texts, none of them empty.")
        if self.per_input and len(self.seed_prompts) != 1:
            raise UsageError("With `per_input`, `seed_prompts` must hold one instruction, which the agent rewrites.")
        if self.input_column == self.output_column:
            raise UsageError(f"`input_column` and `output_column` are both `{self.input_column}`.")
        if wrong := [w for w in (self.verbalizers or {}).values() if not (isinstance(w, str) and w.strip())]:
            raise UsageError(f"`verbalizers` must give texts; got {wrong[0]!r}. In YAML, put yes and no in quotes.")
        # The user may describe the task in place of showing it, but another slot is a misspelt one.
        shown = ("{examples}",) if re.search(r"\{\w+\}", meta_prompt(self)) else ()
        both = ("{prompt}", "{input}")
        for name, text, needed in (
            ("template", self.template, both),
            ("meta_prompt", meta_prompt(self), both if self.per_input else shown),
        ):
            if missing := [slot for slot in needed if slot not in text]:
                raise UsageError(f"`{name}` must contain {missing[0]}.")
        ppo_config(self)
        reason_to_train(self)


def reason_to_train(config: StablePromptConfig, *others: str) -> str | None:
    """What asks for the agent to be trained, if anything does. `others` name what else was given that needs it."""
    changed = [name for name in _TRAINING_FIELDS if getattr(config, name) != getattr(StablePromptConfig, name)]
    changed += [key for key in config.ppo_kwargs if key not in _SAMPLING_KWARGS]
    reason = next(iter([*changed, *others]), None)
    if reason and config.train_agent is False:
        raise UsageError(f"`{reason}` is for training the agent, and `train_agent` is False. Remove one of them.")
    return "train_agent" if config.train_agent else reason


def fill_template(template: str, **values: str) -> str:
    """The template with `values` in its slots. Other braces stay, in the template and in the values."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), template)


def meta_prompt(config: StablePromptConfig) -> str:
    """The template of what the agent is asked."""
    return config.meta_prompt or (_PER_INPUT_META_PROMPT if config.per_input else _SHARED_META_PROMPT)


def ppo_config(config: StablePromptConfig, *, has_adapter: bool = False) -> PPOConfig:
    """The agent's `PPOConfig`."""
    shares_a_query = not config.per_input and config.prompts_per_step > 1
    rate = _ADAPTER_RATE if has_adapter and shares_a_query else _PAPERS_RATE
    own: dict[str, Any] = {"batch_size": config.prompts_per_step}
    own["learning_rate"] = rate if config.learning_rate is None else config.learning_rate
    own |= {name: getattr(config, name) for name in _PPO_FIELDS}
    allowed = {each.name for each in dataclasses.fields(PPOConfig)} - own.keys()
    if wrong := [key for key in config.ppo_kwargs if key not in allowed]:
        raise UsageError(
            f"`ppo_kwargs` cannot set `{wrong[0]}`. It takes the fields of `PPOConfig` that the search's own config "
            "does not decide."
        )
    defaults: dict[str, Any] = {"mini_batch_size": config.prompts_per_step, "reference": "initial"}
    if shares_a_query:
        defaults |= {"temperature": 0.7, "ppo_epochs": 1, "init_kl_coef": 0.02}
        # A step's prompts answer one query, so their mean is a baseline. A new value head would be noise beside it.
        given = config.ppo_kwargs.keys()
        defaults["use_critic"] = bool(given & {"vf_coef", "cliprange_value", "lam"})
        if not given & {"use_score_scaling", "score_scaling"}:
            defaults |= {"score_scaling": "batch", "use_score_norm": True}
    return PPOConfig(**defaults | config.ppo_kwargs | own)
