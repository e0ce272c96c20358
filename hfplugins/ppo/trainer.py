"""`PPOTrainer`."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import ProjectConfiguration
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from ..checkpoints import checkpoint
from ..distributed import ranks
from ..distributed.engine import start_accelerator
from ..errors import NonFiniteError, UsageError
from ..lm.batching import pad_token
from ..lm.chat_template import text_tokenizer
from ..lm.loading import Name
from .config import PPOConfig
from .data import Loader, Order, Row, options_of, prompt_of, query_of, row_at
from .events import Events, check_callback, scalars, tracker_options
from .generation import Generator, training_options
from .maths import KLController
from .models import ModelWithValueHead, upload
from .policy import Policy, check_optimizer, check_reference
from .rewards import Rewards, accepted
from .samples import Batcher, SampleReader
from .saving import Saver
from .update import Learner

_NOT_COLUMNS = ("prompt", "completion", "prompts", "trainer")  # of a row, which rewards and rollouts do not get
_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "env_mask", "token_inputs", "logprobs")
_SHOWN = {"reward": "env/reward_mean", "kl": "objective/kl"}  # on the progress bar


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
        if not isinstance(config, PPOConfig):
            raise UsageError(f"`config` must be an `hfplugins.ppo.PPOConfig`; got {type(config).__name__}.")
        if not isinstance(model, ModelWithValueHead):
            raise UsageError(
                f"`model` needs a value head; got {type(model).__name__}. Wrap it with "
                "`AutoModelForCausalLMWithValueHead.from_pretrained(model)`, or its `Seq2SeqLM` twin."
            )
        if not isinstance(tokenizer := text_tokenizer(tokenizer), PreTrainedTokenizerBase):
            raise UsageError(f"`tokenizer` must be a tokenizer of transformers; got {type(tokenizer).__name__}.")
        config.validate()
        check_optimizer(model, optimizer, lr_scheduler)
        check_reference(model, ref_model)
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
        self.dataloader = None if dataset is None else Loader(dataset, config, data_collator, device)

        models = [model, ref_model or model]
        batcher = Batcher(models, pad_token(tokenizer), config.token_input_padding, training_data_collator)
        self._policy = policy = Policy(
            config, self.accelerator, model, ref_model, optimizer, batcher, num_shared_layers
        )
        self.model, self.optimizer = policy.engine.model, policy.engine.optimizer
        self._rewards.prepare(policy.engine, config.mini_batch_size)
        self._generator = Generator(config, tokenizer, device)
        self._learner = Learner(config, policy, tokenizer)
        self._events = Events(config, policy, tokenizer, lr_scheduler, self.dataloader)
        self._saver = Saver(config, policy, self._learner, self._events, tokenizer, self.dataloader)

        for callback in callbacks or ():
            self.add_callback(callback)
        set_seed(config.seed)
        torch.manual_seed(config.seed + ranks.rank())  # else ranks would answer one prompt with the same tokens
        self._events.fire("on_init_end")

    @property
    def ref_model(self) -> Any:
        """The reference, if it is a model of its own. To move it, write to its weights."""
        return self._policy.ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        raise UsageError("The reference is prepared with the trainer. Move it with `ref_model.load_state_dict(...)`.")

    @property
    def kl_ctl(self) -> KLController:
        return self._learner.kl_ctl

    @kl_ctl.setter
    def kl_ctl(self, controller: KLController) -> None:
        self._learner.kl_ctl = controller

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
        queries = self._reader.queries([query_tensor] if single else query_tensor)
        options = self._generator.options(generation_kwargs, length_sampler, batch_size, single=single)

        def respond(prepared: Any, model: Any) -> Any:
            with self.accelerator.autocast():
                rows = self._generator(prepared, model, queries, return_prompt, **options)
            return torch.stack(rows) if single else rows

        responses, reference = respond(self.model, self.unwrapped_model), self._policy.reference
        if not generate_ref_response:
            return responses
        with reference.active():
            return responses, respond(reference.prepared, reference.module)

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
        with self._naming_step(self.state.global_step + 1):
            with ranks.failing_together():
                samples = self._reader.read(queries, responses, scores, response_masks, token_inputs)
            empty = [index for index, sample in enumerate(samples) if not sample.mask.any()]
            if all(ranks.gather(len(empty) == len(samples))):
                raise UsageError("No response has a token to train on: all are empty or masked.")
        if empty:
            message = f"The responses of samples {empty} have no token to train on, so their scores teach nothing."
            warnings.warn(message, stacklevel=2)
        self._events.begin_training()
        self._events.fire("on_step_begin")
        with self._naming_step(self.state.global_step + 1), self._policy.updating():
            stats = self._learner.update(samples, before_update=self._keep_if_best)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
            self._policy.engine.follow_learning_rates()
        if self.config.optimize_device_cache:
            clear_device_cache(garbage_collection=True)
        self._events.end_step(stats["ppo/loss/total"])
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
        self._events.log_stats(stats, batch, rewards, list(columns_to_log))

    def save_pretrained(self, save_directory: Name) -> None:
        """Write the model, the tokenizer and, unless the folder has a README, a model card."""
        self._saver.save_model(Path(save_directory))
        if self.config.output_dir and Path(save_directory).resolve() == Path(self.config.output_dir).resolve():
            self._saver.save_history()  # a loop of the user's own has no other end

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str | None:
        """Upload what `save_pretrained` writes. Takes `private`, `token`, `branch`, `commit_message` and the like."""
        return upload(self.save_pretrained, repo_id, **kwargs)

    def save_state(self, output_dir: Name) -> None:
        """Write a checkpoint. Its folder also loads as a model."""
        with self._naming_step(self.state.global_step):
            self._policy.check_outputs()
        self._saver.save_state(Path(output_dir), self.lr_scheduler)

    def load_state(self, input_dir: Name) -> None:
        """Go on from a checkpoint. Build this trainer as the run's first one was built."""
        self._saver.load_state(Path(input_dir), self.lr_scheduler)

    def train(self, resume_from_checkpoint: Name | bool | None = None) -> TrainOutput:
        """Generate, reward and step, `max_steps` times. `True` resumes from the newest complete checkpoint."""
        self.resume(resume_from_checkpoint)
        return self.run()

    def resume(self, resume_from_checkpoint: Name | bool | None) -> None:
        """The first half of `train`: load the checkpoint, or make sure that a new run overwrites none."""
        folder, step = self.config.output_dir and Path(self.config.output_dir), self.state.global_step
        if resume_from_checkpoint is True:
            if not folder or (newest := checkpoint.newest_complete(folder)) is None:
                raise UsageError(f"There is no complete checkpoint to resume from: `output_dir` is {folder}.")
            self.load_state(newest)
        elif resume_from_checkpoint:
            self.load_state(resume_from_checkpoint)
        elif step >= self.state.max_steps:
            raise UsageError(f"This trainer has already taken its {step} steps. To go on, resume in a new one.")
        elif step == 0 and folder and self.config.save_steps and (old := checkpoint.newest_complete(folder)):
            raise UsageError(
                f"{old} is an earlier run's, which this one would overwrite. Pass `resume_from_checkpoint=True`, "
                "or choose another `output_dir`."
            )

    def run(self, *, stopped: bool = False, updates: bool = True) -> TrainOutput:
        """The second half of `train`: take the remaining steps. A run that has `stopped` only ends.

        Without `updates`, a step generates, rewards, logs and saves, and leaves the weights as they are.
        """
        if self.dataloader is None or not self._rewards:
            raise UsageError("`train()` needs a `dataset` and `reward_funcs`. Without them, call `step` yourself.")
        if self.config.token_input_padding and self._rollout_func is None:
            raise UsageError("`token_input_padding` declares side inputs, which `train()` gets from a `rollout_func`.")
        events, state, order = self._events, self.state, self.dataloader.order
        options = training_options(self.config)
        if not updates:
            self._saver.is_tuned = self._generator.warns_off_policy = False
        with ranks.failing_together():
            self._check_rows(order, options.get("max_new_tokens", 1))
        order.resume(order.epoch, order.taken)
        state.num_train_epochs = -(-state.max_steps // len(order))
        events.control.should_training_stop = False
        events.begin_training()
        events.control.should_training_stop |= stopped
        logs: dict[str, float] = {}
        is_new, title = state.global_step == 0, "PPO" if updates else "Sampling"
        with tqdm(initial=state.global_step, total=state.max_steps, disable=ranks.rank() > 0, desc=title) as bar:
            while state.global_step < state.max_steps and not events.requested("should_training_stop"):
                events.fire("on_epoch_begin")
                for indices in order:
                    state.epoch = order.epoch + order.taken / len(order)
                    logs = self._train_on([row_at(self.dataset, index) for index in indices], options, updates)
                    bar.set_postfix({name: logs[key] for name, key in _SHOWN.items() if key in logs}, refresh=False)
                    bar.update()
                    if events.requested("should_save"):
                        self._save_checkpoint()
                    if events.requested("should_training_stop") or events.requested("should_epoch_stop"):
                        break
                events.fire("on_epoch_end")
        if updates and is_new and state.global_step and not self._policy.engine.has_stepped:
            raise NonFiniteError(
                f"Every update of the {state.global_step} steps was skipped, for its ratio or for an overflow in fp16, "
                "so nothing was trained. Raise `ratio_threshold`, avoid fp16, or train for longer."
            )
        events.end_training()
        with self._naming_step(state.global_step):
            self._policy.check_outputs()
        self._saver.save_history()
        losses = [entry["ppo/loss/total"] for entry in state.log_history if "ppo/loss/total" in entry]
        return TrainOutput(state.global_step, sum(losses) / max(len(losses), 1), logs)

    def _check_rows(self, order: Order, max_new_tokens: int) -> None:
        """Read every row that this rank's steps will use, so that a bad one does not end the run an hour in."""
        steps, new = self.state.max_steps, 0 if self.is_encoder_decoder else max_new_tokens
        for index in range(order.rows) if steps > len(order) else order.batches(0)[:steps].flatten().tolist():
            try:
                prompt_of(row := row_at(self.dataset, index), self.tokenizer)
                if self._rollout_func is None:
                    length = len(self._reader.query(query_of(row, self.tokenizer)))
                    if length + new > (limit := self.max_length):
                        raise UsageError(f"its {length} tokens and {new} new ones exceed `max_length` ({limit}).")
            except UsageError as error:
                raise UsageError(f"Row {index} of the dataset: {error}") from None

    def _train_on(self, rows: list[Row], options: dict[str, Any], updates: bool) -> dict[str, float]:
        """Generate, reward, step and log."""
        prompts = [prompt_of(row, self.tokenizer) for row in rows]
        columns = {name: [each.get(name) for each in rows] for name in _column_names(rows)}
        if self._rollout_func is None:
            queries = [torch.as_tensor(query_of(row, self.tokenizer)) for row in rows]
            rollout: Mapping[str, Any] = {"prompt_ids": queries, "completion_ids": self.generate(queries, **options)}
        else:
            rollout = self._rollout_func(prompts, self, **accepted(self._rollout_func, columns))
            with ranks.failing_together():
                _check_rollout(rollout, len(rows))

        responses = [torch.as_tensor(response, dtype=torch.long) for response in rollout["completion_ids"]]
        ids = [response[int(self.is_encoder_decoder) :].tolist() for response in responses]  # no start token
        texts = [self.tokenizer.decode(response, skip_special_tokens=True) for response in ids]
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        columns |= {name: value for name, value in rollout.items() if name not in _ROLLOUT_KEYS}
        own = {"prompts": prompts, "completions": completions, "completion_ids": ids, "trainer_state": self.state}
        with self._naming_step(self.state.global_step + 1):
            scores, reward_means = self._rewards(columns | own, [options_of(row).get("tools") for row in rows])

        stats = {}
        if updates:
            masks, token_inputs = rollout.get("env_mask"), rollout.get("token_inputs")
            stats = self.step(rollout["prompt_ids"], responses, scores, masks, token_inputs=token_inputs)
        else:
            self._events.fire("on_step_begin")
            self._events.end_step(loss=0)
        self.log_stats(stats | reward_means, {"query": list(map(str, prompts)), "response": texts}, scores)
        return scalars(self.state.log_history[-1])

    def _save_checkpoint(self) -> None:
        if self.config.output_dir is None:
            raise UsageError("A callback asked for a checkpoint, and the config has no `output_dir`.")
        self.save_state(newest := Path(self.config.output_dir, f"checkpoint-{self.state.global_step}"))
        if self.config.save_total_limit and ranks.rank() == 0:
            saved = checkpoint.list_checkpoints(newest.parent)
            for old in saved[saved.index(newest) + self.config.save_total_limit :]:
                shutil.rmtree(old)
        self._events.fire("on_save")

    def _keep_if_best(self, score: float) -> None:
        """Save and push the present weights if their mean score is a record. The latest win a tie."""
        config, state = self.config, self.state
        if state.global_step % config.compare_steps or (state.best_metric is not None and score < state.best_metric):
            return
        if config.save_best and config.output_dir is not None:
            self._saver.save_best(folder := Path(config.output_dir, "best"), is_first=state.best_metric is None)
            state.best_model_checkpoint = str(folder)
        state.best_metric, state.best_global_step = score, state.global_step
        if config.push_to_hub_if_best_kwargs:
            self.push_to_hub(**config.push_to_hub_if_best_kwargs)

    @contextmanager
    def _naming_step(self, step: int) -> Iterator[None]:
        """Add to an error the step, counted from 1, and where the run can go on from."""
        try:
            yield
        except UsageError as error:
            last = self._saver.last_checkpoint
            saved = f"The last good checkpoint is {last}." if last else "There is no checkpoint."
            error.args = (f"{error} This was step {step}. {saved}",)
            raise


def _column_names(rows: list[Row]) -> list[str]:
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in _NOT_COLUMNS]


def _check_rollout(rollout: Any, count: int) -> None:
    for key in ("prompt_ids", "completion_ids"):
        if not isinstance(rollout, Mapping) or len(rollout.get(key, ())) != count:
            raise UsageError(f"`rollout_func` must return a dict whose `{key}` has one entry for each prompt.")
