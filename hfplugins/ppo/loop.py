"""`train()`: generate, reward and step, over the dataset."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm
from transformers.trainer_utils import TrainOutput

from ..checkpoints import checkpoint
from ..distributed import ranks
from ..errors import NonFiniteError, UsageError
from .data import PROMPT_COLUMNS
from .generation import LENGTHS, merged
from .rewards import accepted
from .statistics import scalars

if TYPE_CHECKING:
    from .trainer import PPOTrainer

Row = Mapping[str, Any]

_NEW_TOKENS = 64  # unless `generation_kwargs` sets a length
_NOT_COLUMNS = ("prompt", "completion", "prompts", "trainer")
_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "env_mask", "token_inputs", "logprobs")


class Loop:
    def __init__(self, trainer: "PPOTrainer") -> None:
        config = trainer.config
        if trainer._order is None or not trainer._rewards:
            raise UsageError("`train()` needs a `dataset` and `reward_funcs`. Without them, call `step` yourself.")
        if config.token_input_padding and trainer._rollout_func is None:
            raise UsageError("`token_input_padding` declares side inputs, which `train()` gets from a `rollout_func`.")
        self._trainer = trainer
        self._order = trainer._order
        self._events = trainer._events
        self._folder = None if config.output_dir is None else Path(config.output_dir)
        self._generation = merged({"do_sample": True, "batch_size": config.batch_size}, config.generation_kwargs)
        if not self._generation.keys() & LENGTHS:
            self._generation["max_new_tokens"] = _NEW_TOKENS
        if self._generation.get("num_return_sequences", 1) != 1:
            raise UsageError("`train()` samples one response per row. For more, repeat the rows.")

    def run(self, *, stopped: bool = False) -> TrainOutput:
        trainer, events, state = self._trainer, self._events, self._events.state
        with ranks.failing_together():
            self._check_rows()
        self._order.resume(self._order.epoch, self._order.taken)
        state.num_train_epochs = -(-state.max_steps // len(self._order))
        events.control.should_training_stop = False
        events.begin()
        events.control.should_training_stop |= stopped
        logs: dict[str, float] = {}
        is_new = state.global_step == 0
        with tqdm(initial=state.global_step, total=state.max_steps, disable=ranks.index() > 0, desc="PPO") as bar:
            while state.global_step < state.max_steps and not self._asked("should_training_stop"):
                events.fire("on_epoch_begin")
                for indices in self._order:
                    state.epoch = self._order.epoch + self._order.taken / len(self._order)
                    logs = self._step([trainer.dataset[index] for index in indices])
                    bar.set_postfix(reward=logs["env/reward_mean"], kl=logs["objective/kl"], refresh=False)
                    bar.update()
                    if self._asked("should_save"):
                        self._save()
                    if self._asked("should_training_stop") or self._asked("should_epoch_stop"):
                        break
                events.fire("on_epoch_end")
        if is_new and state.global_step and not trainer._has_stepped:
            raise NonFiniteError(
                f"Every update of the {state.global_step} steps was skipped, for its ratio or for an overflow in fp16, "
                "so nothing was trained. Raise `ratio_threshold`, avoid fp16, or train for longer."
            )
        events.end()
        with trainer._divergence.naming(state.global_step):
            trainer._divergence.check_outputs()
        losses = [entry["ppo/loss/total"] for entry in state.log_history if "ppo/loss/total" in entry]
        return TrainOutput(state.global_step, sum(losses) / max(len(losses), 1), logs)

    def _asked(self, flag: str) -> bool:
        """A callback may ask on one rank only."""
        return any(ranks.gather(getattr(self._events.control, flag)))

    def resume(self, asked: Any) -> None:
        folder, step = self._folder, self._events.state.global_step
        if asked is True:
            if (newest := checkpoint.newest_complete(folder) if folder else None) is None:
                raise UsageError(f"There is no complete checkpoint to resume from: `output_dir` is {folder}.")
            self._trainer.load_state(newest)
        elif asked:
            self._trainer.load_state(asked)
        elif step >= self._events.state.max_steps:
            raise UsageError(f"This trainer has already taken its {step} steps. To go on, resume in a new one.")
        elif step == 0 and folder and self._trainer.config.save_steps and (old := checkpoint.newest_complete(folder)):
            raise UsageError(
                f"{old} is an earlier run's, which this one would overwrite. Pass `resume_from_checkpoint=True`, "
                "or choose another `output_dir`."
            )

    def _check_rows(self) -> None:
        """Read every row that this rank's steps will use, so that a bad one does not end the run an hour in."""
        trainer, order = self._trainer, self._order
        steps = self._events.state.max_steps
        for index in range(order.rows) if steps > len(order) else order.batches(0)[:steps].flatten().tolist():
            try:
                prompt = self._prompt(row := trainer.dataset[index])
                if trainer._rollout_func is None:
                    length, limit = len(trainer._reader.query(self._query(row, prompt))), trainer._reader.max_length
                    new = 0 if trainer.is_encoder_decoder else self._generation.get("max_new_tokens", 1)
                    if length + new > limit:
                        raise UsageError(f"its {length} tokens and {new} new ones exceed `max_length` ({limit}).")
            except UsageError as error:
                raise UsageError(f"Row {index} of the dataset: {error}") from None

    def _prompt(self, row: Row) -> Any:
        """Text, or a list of messages."""
        if not isinstance(row, Mapping) or all(row.get(column) is None for column in PROMPT_COLUMNS):
            raise UsageError("it has no `prompt`, `query` or `input_ids`.")
        prompt = next((row[column] for column in ("prompt", "query") if row.get(column) is not None), None)
        if prompt is None:
            return self._trainer.tokenizer.decode(row["input_ids"], skip_special_tokens=True)
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(m, Mapping) and "role" in m for m in prompt)
        if not (is_chat or isinstance(prompt, str)):
            raise UsageError(f"its prompt must be text or a list of messages; got {prompt!r:.60}.")
        return prompt

    def _query(self, row: Row, prompt: Any) -> Any:
        tokenizer = self._trainer.tokenizer
        if row.get("input_ids") is not None:
            tokens, mask = row["input_ids"], row.get("attention_mask")
            if mask is not None and len(mask) != len(tokens):
                raise UsageError(f"it has {len(tokens)} `input_ids`, and {len(mask)} values in its `attention_mask`.")
            return tokens if mask is None else torch.as_tensor(tokens)[torch.as_tensor(mask).bool()]
        if isinstance(prompt, str):
            return tokenizer(prompt)["input_ids"]
        if not tokenizer.chat_template:
            raise UsageError("its prompt is a list of messages, and the tokenizer has no chat template.")
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]

    def _rollout(self, rows: list[Row], prompts: list[Any], columns: dict[str, Any]) -> Mapping[str, Any]:
        trainer = self._trainer
        if trainer._rollout_func is None:
            queries = [torch.as_tensor(self._query(*pair)) for pair in zip(rows, prompts, strict=True)]
            options = {**self._generation, "return_prompt": False}
            return {"prompt_ids": queries, "completion_ids": trainer.generate(queries, **options)}
        rollout = trainer._rollout_func(prompts, trainer, **accepted(trainer._rollout_func, columns))
        with ranks.failing_together():
            for key in _ROLLOUT_KEYS[:2]:
                if not isinstance(rollout, Mapping) or len(rollout.get(key, ())) != len(prompts):
                    raise UsageError(f"`rollout_func` must return a dict whose `{key}` has one entry for each prompt.")
        return rollout

    def _step(self, rows: list[Row]) -> dict[str, float]:
        trainer = self._trainer
        prompts = [self._prompt(row) for row in rows]
        names = {name: None for row in rows for name in row if name not in _NOT_COLUMNS}
        columns = {name: [row.get(name) for row in rows] for name in names}
        rollout = self._rollout(rows, prompts, columns)
        responses = [torch.as_tensor(response, dtype=torch.long) for response in rollout["completion_ids"]]
        ids = [response[int(trainer.is_encoder_decoder) :].tolist() for response in responses]  # no start token
        texts = [trainer.tokenizer.decode(response, skip_special_tokens=True) for response in ids]
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        with trainer._divergence.naming(trainer.state.global_step + 1):
            scores, reward_means = trainer._rewards(
                columns
                | {name: value for name, value in rollout.items() if name not in _ROLLOUT_KEYS}
                | {"prompts": prompts, "completions": completions, "completion_ids": ids}
                | {"trainer_state": trainer.state}
            )
        masks = rollout.get("env_mask", [torch.ones_like(response) for response in responses])
        stats = trainer.step(rollout["prompt_ids"], responses, scores, masks, token_inputs=rollout.get("token_inputs"))
        trainer.log_stats(stats | reward_means, {"query": list(map(str, prompts)), "response": texts}, scores)
        return scalars(trainer.state.log_history[-1])

    def _save(self) -> None:
        if self._folder is None:
            raise UsageError("A callback asked for a checkpoint, and the config has no `output_dir`.")
        step, limit = self._events.state.global_step, self._trainer.config.save_total_limit
        self._trainer.save_state(newest := self._folder / f"checkpoint-{step}")
        if limit and ranks.index() == 0:
            saved = checkpoint.list_checkpoints(self._folder)
            for old in saved[saved.index(newest) + limit :]:
                shutil.rmtree(old)
        self._events.fire("on_save")
