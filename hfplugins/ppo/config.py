"""`PPOConfig`."""

import json
import math
import sys
import warnings
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..errors import UsageError, check_choice, check_count, check_flag, check_number

_COUNTS = ("steps", "batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs", "compare_steps")
_OPTIONAL_COUNTS = ("max_steps", "max_length", "save_steps", "save_total_limit")
_NUMBERS = ("learning_rate", "init_kl_coef", "gamma", "lam", "vf_coef")
_POSITIVE = ("target", "horizon", "temperature")
_LIMITS = ("cliprange", "cliprange_value", "target_kl", "ratio_threshold", "max_grad_norm", "score_clip")
_OWN_INPUTS = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")

if TYPE_CHECKING:
    JSONDict = dict[str, Any]
else:

    class JSONDict(dict):
        """The type of a mapping's field. `HfArgumentParser` calls it on the flag's text."""

        def __new__(cls, text: str = "{}") -> dict[str, Any]:
            if not isinstance(mapping := json.loads(text), dict):
                raise ValueError(text)
            return mapping


@dataclass
class PPOConfig:
    """The fields of TRL 0.11.4's `PPOConfig`, with its defaults, and then ours. `docs/methods/ppo.md` has them all."""

    exp_name: str = field(default_factory=lambda: Path(sys.argv[0]).stem)
    seed: int = 0
    log_with: str | None = None
    task_name: str | None = None
    model_name: str = "gpt2"
    query_dataset: str = "stanfordnlp/imdb"
    reward_model: str = "sentiment-analysis:lvwerra/distilbert-imdb"
    remove_unused_columns: bool = True
    tracker_kwargs: JSONDict = field(default_factory=dict)
    accelerator_kwargs: JSONDict = field(default_factory=dict)
    project_kwargs: JSONDict = field(default_factory=dict)
    tracker_project_name: str = "trl"
    push_to_hub_if_best_kwargs: JSONDict = field(default_factory=dict)
    steps: int = 20000
    learning_rate: float = 1.41e-5
    adap_kl_ctrl: bool = True
    init_kl_coef: float = 0.2
    kl_penalty: Literal["kl", "abs", "mse", "full"] = "kl"
    target: float = 6.0
    horizon: float = 10000.0
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    batch_size: int = 128
    forward_batch_size: int | None = None
    mini_batch_size: int = 128
    gradient_accumulation_steps: int = 1
    world_size: int | None = None
    ppo_epochs: int = 4
    max_grad_norm: float | None = None
    optimize_cuda_cache: bool | None = None
    optimize_device_cache: bool = False
    early_stopping: bool = False
    target_kl: float = 1.0
    compare_steps: int = 1
    ratio_threshold: float = 10.0
    use_score_scaling: bool = False
    use_score_norm: bool = False
    score_clip: float | None = None
    whiten_rewards: bool = False
    gradient_checkpointing: bool = False
    # These five and `world_size` are derived, and a value given for one is overwritten.
    is_encoder_decoder: bool | None = None
    is_peft_model: bool | None = None
    backward_batch_size: int | None = None
    global_backward_batch_size: int | None = None
    global_batch_size: int | None = None
    dataset_num_proc: int | None = None

    _: KW_ONLY
    token_input_padding: JSONDict = field(default_factory=dict)
    score_scaling: Literal["running", "batch"] = "running"
    use_critic: bool = True
    reference: Literal["base", "initial"] | None = None
    temperature: float = 1.0
    max_length: int | None = None
    generation_kwargs: JSONDict = field(default_factory=dict)
    ds3_gather_for_generation: bool = True
    max_steps: int | None = None
    output_dir: str | None = None
    save_steps: int | None = None
    save_total_limit: int | None = None
    save_best: bool = False

    def __post_init__(self) -> None:
        if self.forward_batch_size is not None:
            warnings.warn("`forward_batch_size` is deprecated: it sets `mini_batch_size`.", FutureWarning, stacklevel=3)
            self.mini_batch_size = self.forward_batch_size
        if self.optimize_cuda_cache is not None:
            warnings.warn(
                "`optimize_cuda_cache` does nothing. Use `optimize_device_cache`.", FutureWarning, stacklevel=3
            )
        self.validate()
        if self.use_score_norm and not self.use_score_scaling:
            warnings.warn("`use_score_norm` does nothing without `use_score_scaling`.", stacklevel=3)

    @property
    def total_ppo_epochs(self) -> int:
        return math.ceil(self.steps / self.batch_size)

    def to_dict(self) -> dict[str, Any]:
        """The settings, with nested ones as `outer/inner`, and without tokens."""
        return _flattened({**vars(self), "total_ppo_epochs": self.total_ppo_epochs})

    def validate(self) -> None:
        """Check the fields, and derive some. The trainer does so again, since scripts assign to fields."""
        for name in (*_COUNTS, *(name for name in _OPTIONAL_COUNTS if getattr(self, name) is not None)):
            check_count(name, getattr(self, name))
        for name in _NUMBERS:
            check_number(name, getattr(self, name))
        for name in (*_POSITIVE, *(name for name in _LIMITS if getattr(self, name) not in (None, math.inf))):
            if check_number(name, getattr(self, name)) == 0 and name not in ("target_kl", "cliprange_value"):
                raise UsageError(f"`{name}` must be above 0.")
        if self.gamma > 1 or self.lam > 1:
            raise UsageError(f"`gamma` and `lam` must be 1 or less; got {self.gamma} and {self.lam}.")
        check_choice("kl_penalty", self.kl_penalty, "kl", "abs", "mse", "full")
        check_choice("score_scaling", self.score_scaling, "running", "batch")
        self.use_score_scaling |= self.score_scaling == "batch"
        check_flag("use_critic", self.use_critic)
        check_choice("reference", self.reference or "base", "base", "initial")
        self.backward_batch_size = self.mini_batch_size * self.gradient_accumulation_steps
        if self.batch_size % self.backward_batch_size:
            raise UsageError(
                f"`batch_size` ({self.batch_size}) must be a multiple of `mini_batch_size` ({self.mini_batch_size}) "
                f"times `gradient_accumulation_steps` ({self.gradient_accumulation_steps})."
            )
        self._check_outputs()
        if not isinstance(self.token_input_padding, dict):
            raise UsageError("`token_input_padding` must map each side input's name to its filler: {'values': 0}.")
        for name, filler in self.token_input_padding.items():
            if name in _OWN_INPUTS:
                raise UsageError(f"`token_input_padding` cannot declare `{name}`, which the trainer supplies.")
            if not isinstance(filler, int | float) or not math.isfinite(filler):
                raise UsageError(f"The filler of `{name}` must be a finite number or a bool; got {filler!r}.")

    def _check_outputs(self) -> None:
        if self.push_to_hub_if_best_kwargs and "repo_id" not in self.push_to_hub_if_best_kwargs:
            raise UsageError("`push_to_hub_if_best_kwargs` needs a `repo_id`.")
        for name in ("save_steps", "save_best"):
            if getattr(self, name) and self.output_dir is None:
                raise UsageError(f"`{name}` needs an `output_dir`.")


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}/")
        elif key != "token":
            flat[f"{prefix}{key}"] = value
    return flat
