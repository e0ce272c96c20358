"""`PPOTrainer`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import ProjectConfiguration
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from ..distributed import ranks
from ..distributed.engine import Engine, start_accelerator
from ..distributed.precision import train_in_fp32
from ..errors import UsageError
from ..lm.batching import pad_token
from . import best, data, hub, maths, reporting, saved_state, statistics, update
from .arguments import checked_arguments, default_optimizer
from .batches import Batcher
from .config import PPOConfig
from .controllers import KLController, RunningMoments, scaled_scores
from .divergence import Divergence
from .events import Events, check_callback, tracker_options
from .generation import Generator
from .loop import Loop
from .models import ModelWithValueHead
from .plugins import Plugins
from .references import prepare_reference, second_model
from .rewards import Rewards
from .samples import Sample, SampleReader, warn_of_untrained
from .scoring import Scorer

Folder = str | os.PathLike[str]


class PPOTrainer:
    """The trainer of `trl==0.11.4`: call `generate` and `step` from a loop of your own, or call `train`.

    With several processes, each must make the same calls in the same order.
    """

    def __init__(
        self,
        config: PPOConfig | None = None,
        model: ModelWithValueHead | None = None,
        ref_model: ModelWithValueHead | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        data_collator: Callable[..., Any] | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: LRScheduler | None = None,
        training_data_collator: Callable[..., Any] | None = None,
        *,
        reward_funcs: Any = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
    ) -> None:
        config, model = checked_arguments(config, model, tokenizer, optimizer, lr_scheduler)
        for callback in callbacks or ():
            check_callback(callback)
        self.config, self.tokenizer, self.dataset, self.lr_scheduler = config, tokenizer, dataset, lr_scheduler
        self.is_encoder_decoder = config.is_encoder_decoder = model.is_encoder_decoder
        self.is_peft_model = config.is_peft_model = model.is_peft_model
        self._reader = SampleReader(config, model, tokenizer)
        self.unwrapped_model, self.max_length = model, self._reader.max_length
        self._rewards, self._rollout_func = Rewards(reward_funcs), rollout_func

        project = ProjectConfiguration(**tracker_options(config))
        options = {"log_with": config.log_with, "project_config": project, **config.accelerator_kwargs}
        self.accelerator = start_accelerator(**options)
        self.current_device = device = self.accelerator.device
        config.world_size = world = self.accelerator.num_processes
        self.is_distributed = world > 1
        config.global_batch_size = config.batch_size * world
        config.global_backward_batch_size = config.mini_batch_size * config.gradient_accumulation_steps * world
        self._order, self.dataloader = None, None
        if dataset is not None:
            self._order = data.order_of(dataset, config)
            self.dataloader = data.Loader(data.used_columns(dataset, config), self._order, data_collator, device)

        if self.accelerator.state.deepspeed_plugin is None:  # DeepSpeed keeps fp32 weights of its own
            train_in_fp32(model, optimizer, autocast=self.accelerator.native_amp)
        second = second_model(model, ref_model, num_shared_layers)
        if config.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        self._engine = engine = Engine(
            self.accelerator,
            model.eval(),
            optimizer or default_optimizer(model, config, self.accelerator),
            micro_batch_size=config.mini_batch_size,
            accumulation=config.gradient_accumulation_steps,
            max_grad_norm=config.max_grad_norm,
        )
        self._policy, self.model, self.optimizer = model, engine.model, engine.optimizer
        self._first_rates = engine.learning_rates()
        self._reference = prepare_reference(engine, model, second, config)
        self._reference_kind = type(self._reference).__name__  # a plugin may replace it
        self._first_reference: str | None = self._reference.fingerprint()
        self._rewards.prepare(engine, config.mini_batch_size)

        batcher = Batcher(
            [model, second or model], pad_token(tokenizer), config.token_input_padding, training_data_collator
        )
        self._scorer = Scorer(config, self.model, self._reference, batcher, device)
        self._divergence = Divergence(engine, self._scorer)
        self._has_stepped = False  # whether the optimizer has, in this process
        self._rows_digest: str | None = None
        self._generator = Generator(config, tokenizer, device)
        self.kl_ctl = KLController(config.init_kl_coef, config.target if config.adap_kl_ctrl else None, config.horizon)
        self._moments = RunningMoments()
        self._logged_steps = 0  # calls of `log_stats`
        self._best_score: float | None = None

        reporting.start_trackers(self.accelerator, config)
        objects = {"model": model, "processing_class": tokenizer, "optimizer": self.optimizer}
        self._events = Events(config, self.accelerator, Plugins(self), lr_scheduler=lr_scheduler, **objects)
        for callback in callbacks or ():
            self.add_callback(callback)
        self._events.handler.train_dataloader = self.dataloader
        set_seed(config.seed)
        torch.manual_seed(config.seed + ranks.index())  # else ranks would answer one prompt with the same tokens
        self._events.fire("on_init_end")

    @property
    def ref_model(self) -> Any:
        """The reference, if it is a model of its own. To move it, write to its weights."""
        return None if self._reference.module is self._policy else self._reference.prepared

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        raise UsageError("The reference is prepared with the trainer. Move it with `ref_model.load_state_dict(...)`.")

    @property
    def control(self) -> TrainerControl:
        """What the callbacks ask for. `train` obeys it, and a loop of your own may."""
        return self._events.control

    @property
    def state(self) -> TrainerState:
        return self._events.state

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self._events.add(callback)

    def generate(
        self,
        query_tensor: Tensor | Sequence[Tensor],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int | None = None,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Any:
        """For a list of queries, a list of responses that end at their first EOS. For one query, a 2-D tensor.

        With `generate_ref_response`, a pair: the policy's, then the reference's. `batch_size` is 4 by default.
        """
        single = isinstance(query_tensor, Tensor)
        request = self._generator.request(
            self._reader.queries([query_tensor] if single else query_tensor),
            generation_kwargs,
            single=single,
            length_sampler=length_sampler,
            batch_size=batch_size,
            return_prompt=return_prompt,
        )

        def respond(prepared: Any, module: Any) -> Any:
            with self.accelerator.autocast():
                rows = self._generator(prepared, module, request)
            return torch.stack(rows) if single else rows

        responses = respond(self.model, self._policy)
        if generate_ref_response:
            with self._reference.active():
                return responses, respond(self._reference.prepared, self._reference.module)
        return responses

    def step(
        self,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        scores: Sequence[Tensor | float],
        response_masks: Sequence[Tensor] | None = None,
        *,
        token_inputs: Mapping[str, Sequence[Tensor]] | None = None,
    ) -> dict[str, Any]:
        """Take one PPO update on `batch_size` samples, and return its statistics.

        A response mask is 0 at tokens that the policy did not choose. A side input covers query and response.
        """
        with self._divergence.naming(self.state.global_step + 1):
            with ranks.failing_together():
                samples = self._reader.read(queries, responses, scores, response_masks, token_inputs)
            if not any(ranks.gather(any(sample.mask.any() for sample in samples))):
                raise UsageError("No response has a token to train on: all are empty or masked.")
        warn_of_untrained(samples)
        self._events.begin()
        self._events.fire("on_step_begin")
        with self._divergence.naming(self.state.global_step + 1):
            stats = self._update(samples)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
            self._engine.follow_learning_rates()
        if self.config.optimize_device_cache:
            clear_device_cache(garbage_collection=True)
        self.state.global_step += 1
        self._events.plugins.after_update(stats["ppo/loss/total"])
        self._events.fire("on_step_end")
        if self.config.log_with == "wandb":
            return {name: np.float64(value) if isinstance(value, float) else value for name, value in stats.items()}
        return stats

    def log_stats(
        self,
        stats: Mapping[str, Any],
        batch: Mapping[str, Any],
        rewards: Iterable[Tensor | float],
        columns_to_log: Iterable[str] = ("query", "response"),
    ) -> None:
        """Send `stats` and the raw rewards to the `log_with` tracker, and their numbers to the callbacks."""
        logs = {**stats, **reporting.reward_logs(self.config, batch, rewards, columns_to_log)}
        self._logged_steps += 1
        if self.config.log_with == "wandb":
            self.accelerator.log(logs)
        else:
            self.accelerator.log(statistics.scalars(logs), step=self._logged_steps)
        self._events.log(statistics.scalars(logs))

    def train(self, resume_from_checkpoint: Folder | bool | None = None) -> TrainOutput:
        """Generate, reward and step, `max_steps` times. `True` resumes from the newest complete checkpoint."""
        self.resume(resume_from_checkpoint)
        return self.run()

    def resume(self, resume_from_checkpoint: Folder | bool | None) -> None:
        """The first half of `train`: load the checkpoint, or make sure that a new run overwrites none."""
        Loop(self).resume(resume_from_checkpoint)

    def run(self, *, stopped: bool = False) -> TrainOutput:
        """The second half of `train`: take the remaining steps. A run that has `stopped` only ends."""
        return Loop(self).run(stopped=stopped)

    def save_pretrained(self, save_directory: Folder) -> None:
        """Write the model, the tokenizer and, unless the folder has a README, a model card."""
        folder = Path(save_directory)
        has_card = (folder / "README.md").exists()
        self._policy.save_pretrained(folder)
        if ranks.index() == 0:
            self.tokenizer.save_pretrained(folder)
            if not has_card:
                reporting.write_card(folder, self._policy)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str | None:
        """Upload what `save_pretrained` writes. Takes `private`, `token`, `branch`, `commit_message` and the like."""
        return hub.push(self.save_pretrained, repo_id, **kwargs)

    def save_state(self, output_dir: Folder) -> None:
        """Write a checkpoint. Its folder also loads as a model."""
        with self._divergence.naming(self.state.global_step):
            self._divergence.check_outputs()
        saved_state.save(self, Path(output_dir))
        self._divergence.checkpoint = Path(output_dir)

    def load_state(self, input_dir: Folder) -> None:
        """Go on from a checkpoint. Build this trainer as the run's first one was built."""
        saved_state.load(self, Path(input_dir))
        self._divergence.checkpoint = Path(input_dir)

    def _update(self, samples: list[Sample]) -> dict[str, Any]:
        config, kl_coef = self.config, self.kl_ctl.value
        for model in (self.model, self._reference.prepared):
            model.eval()
        raw = [score for own in ranks.gather([sample.score for sample in samples]) for score in own]
        clock = statistics.Clock()

        rollouts = self._scorer.rollouts(samples)
        with ranks.failing_together():
            update.require_finite(rollouts)
        best.keep_if_best(self, sum(raw) / len(raw))
        clock.lap("forward_pass")

        self._moments = (self._moments if config.score_scaling == "running" else RunningMoments()).merged(raw)
        all_scores = scaled_scores(torch.tensor(raw, dtype=torch.float64), self._moments, config).float()
        own_scores = all_scores.view(ranks.count(), -1)[ranks.index()].to(self.current_device)
        rewards = maths.token_rewards(own_scores, rollouts.kl, rollouts.mask, kl_coef)
        clock.lap("compute_rewards")

        targets = update.targets(rollouts, rewards, config)
        clock.lap("compute_advantages")

        optimisation = update.Optimisation(config, self._engine, self._scorer, rollouts, targets)
        self._divergence.samples = samples[: config.mini_batch_size]
        passes = optimisation.run()
        self._has_stepped |= optimisation.has_stepped
        self._divergence.check_weights()
        clock.lap("optimize_step")

        columns = statistics.Columns(rollouts, self.is_encoder_decoder, self.tokenizer.padding_side == "left")
        stats = statistics.summarise(rollouts, targets, passes, all_scores, kl_coef, columns)
        stats["ppo/learning_rate"] = float(self.optimizer.param_groups[0]["lr"])
        self.kl_ctl.update(stats["objective/kl"], len(raw))
        clock.lap("calc_stats")
        return stats | clock.times()
