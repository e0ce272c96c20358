"""`trainer: sft` and `trainer: dpo`: from a recipe to one of TRL's trainers."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import trl
from datasets import Dataset
from jinja2 import TemplateError
from transformers import AutoProcessor, Trainer, TrainerCallback, set_seed
from trl import DPOConfig, ModelConfig, ScriptArguments, SFTConfig, get_peft_config
from trl.chat_template_utils import get_training_chat_template
from trl.trainer.utils import create_model_from_path

from ...data.columns import Columns, Formats, check_columns
from ...data.formats import check_one_kind, check_texts, check_tokens, only_preferences, only_supervised
from ...data.mixtures import Mixture, read_mixture
from ...data.sources import Rows, read_splits, split_of, streamed_files
from ...data.text import read_text
from ...data.training_rows import check_chats, standardised
from ...distributed import ranks
from ...errors import UsageError, check_count
from ...integration.evaluation import CannotEvaluate, evaluate_silently
from ...integration.finite import FiniteLossCallback
from ...integration.hub import protect_pushes
from ...integration.templates import tokenizer_of
from ...isolation import Patches
from ...lm.loading import find_file, load_model, load_tokenizer, model_class
from ...messages import explained, listed
from ...plugin import Plugin
from .. import backends
from ..examples import marked_text
from ..models import adapter_to_train, loading_options
from ..recipe import Recipe
from ..values import check_known
from .trainer import TrainerJob

# The errors with which TRL's trainers refuse their settings or rows.
_REFUSALS = (ValueError, OSError, ImportError, NotImplementedError, TemplateError)
_SUPERVISED = (("messages",), ("prompt", "completion"), ("input_ids",), ("conversations",))
_PREFERENCES = (("chosen", "rejected"),)


@dataclass
class Script(ScriptArguments):
    dataset_columns: dict[str, str] = field(default_factory=dict)


class TRLJob(TrainerJob):
    needed = ("model_name_or_path",)
    trainer: ClassVar[str]  # by its name in TRL, so that only the chosen one is imported
    formats: ClassVar[Formats]  # of the training data, beside a column of plain text
    side_formats: ClassVar[Formats]  # of a built-in plugin's data

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._script = self.fill(Script)
        self.hub |= {key: value for key, value in (self.args.model_init_kwargs or {}).items() if key in self.hub}
        self.has_manifest = any(isinstance(callback, Plugin) for callback in self.callbacks)
        if self.args.max_length is not None:
            check_count("max_length", self.args.max_length)
        if self.args.activation_offloading and not (backends.has_accelerator() or self.is_planned):
            raise UsageError("`activation_offloading` moves activations off a GPU, and there is none. Turn it off.")
        train, test = self._read_data(self.fill(Mixture))
        self.rows = {"train": train} | ({} if test is None else {"evaluation": test})
        if not isinstance(train, Dataset) and self.args.max_steps < 0:
            raise UsageError("Streamed data has no length, so the run needs `max_steps`.")
        text = getattr(self.args, "dataset_text_field", "text")
        for entry in self.plugins:
            for key, rows in entry.datasets.items():
                if entry.is_built_in and key.endswith("_dataset"):  # a user's own plugin may read any columns
                    path = source if isinstance(source := entry.options[key], str) else source["path"]
                    reader, setting = f"`plugins.{entry.name}.{key}`", f"`{key}: {{path: {path}, columns: %s}}`"
                    check_columns(path, rows.column_names, reader, (*self.side_formats, (text,)), setting)

    def check_rows(self) -> None:
        source, template = getattr(self.args, "chat_template_path", None), None  # a file, or a model that has one
        try:
            if source and not Path(source).is_file():
                tokenizer = load_tokenizer([source])
            else:
                tokenizer = load_tokenizer([self.model_name], **self.hub)
                tokenizer.chat_template = read_text(Path(source)) if source else tokenizer.chat_template
        except UsageError:  # building the trainer says more
            return
        if getattr(self.args, "assistant_only_loss", False):
            with suppress(*_REFUSALS):
                template = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        for name, rows in self.rows.items():
            check_chats("training" if name == "train" else name, rows, tokenizer, template)

    def examples(self, trainer: Trainer) -> dict[str, str]:
        prepared = {"train": trainer.train_dataset, "evaluation": trainer.eval_dataset}
        firsts = {name: row for name in self.rows for row in islice(prepared[name], 1)}
        return {name: marked_text(trainer.data_collator([row]), tokenizer_of(trainer)) for name, row in firsts.items()}

    def create_trainer(self) -> Trainer:
        model, rows = self._model_arguments(), {name: standardised(each) for name, each in self.rows.items()}
        misspelt = [TypeError] if self.given.get("model_init_kwargs") else []  # the model's constructor gets them
        with explained(f"{self.trainer} cannot be built", *_REFUSALS, *misspelt):
            trainer = getattr(trl, self.trainer)(
                args=self.args,
                train_dataset=rows["train"],
                eval_dataset=rows.get("evaluation"),
                callbacks=self.callbacks,
                **model,
            )
        if not self.has_manifest:  # plugins see to both
            trainer.add_callback(FiniteLossCallback())
            protect_pushes(trainer)
        if isinstance(trainer.train_dataset, Dataset) and len(trainer.train_dataset) == 0:
            raise UsageError("No training row has a token to learn from. Raise `max_length`.")
        check_tokens(self.rows["train"], trainer.model.config.get_text_config().vocab_size)
        if self._script.ignore_bias_buffers:
            masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
            trainer.model._ddp_params_and_buffers_to_ignore = masks
        return trainer

    def fit(self, trainer: Trainer, checkpoint: Path | None) -> int:
        metric = str(self.args.metric_for_best_model or "loss").removeprefix("eval_")
        # A user's own callback may add metrics, or count evaluations.
        is_known = all(entry.is_built_in for entry in self.plugins)
        if is_known and metric != "loss" and self.args.eval_strategy != "no":
            trainer.add_callback(_MetricCheck(trainer, metric))
        return super().fit(trainer, checkpoint)

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if not (self.args.metric_for_best_model or any(entry.options.get("metric") for entry in self.plugins)):
            description["data"].pop("evaluation", None)  # no scores from before and after a resume are compared
        return description | {"files": replace(description["files"], streamed=self._streamed_files())}

    def _model_arguments(self) -> dict[str, Any]:
        """The trainer's arguments for its model: a name for TRL to load, or a saved adapter that goes on training."""
        config, args, name = self.fill(ModelConfig), self.args, self.model_name
        options = loading_options(config, self.hub)
        quantization = options.pop("quantization_config", None)
        options |= args.model_init_kwargs or {}
        if (adapter := adapter_to_train(config, self.given, self.hub)) is None:
            args.model_init_kwargs = options
            return {"model": name, "quantization_config": quantization, "peft_config": get_peft_config(config)}
        ranks.report(f"{name} is an adapter of {adapter.base_model_name_or_path}. That adapter goes on training.")
        args.model_init_kwargs, deepspeed = None, args.deepspeed_plugin
        if quantization:
            options["quantization_config"] = quantization
        if args.world_size > 1 or deepspeed is not None:
            options["device_map"] = None
        # ZeRO-3 gathers weights of one dtype together.
        options["autocast_adapter_dtype"] = bool(quantization) or deepspeed is None or deepspeed.zero_stage != 3
        set_seed(args.seed)
        load_base = partial(create_model_from_path, architecture=model_class(name, **self.hub))
        model = load_model(name, load_base, adapter_config=adapter, is_trainable=True, **options)
        has_tokenizer = find_file(name, "tokenizer_config.json", **self.hub)  # or else TRL takes the base model's
        return {"model": model, "processing_class": has_tokenizer and AutoProcessor.from_pretrained(name, **self.hub)}

    def _streamed_files(self) -> list[Path]:
        script, parts = self._script, self.fill(Mixture).datasets
        if isinstance(self.rows["train"], Dataset):
            return []
        if not parts:
            return streamed_files(script.dataset_name, script.dataset_train_split, name=script.dataset_config)
        return [
            path
            for part in parts
            for path in streamed_files(
                part.path, part.split, name=part.name, data_dir=part.data_dir, data_files=part.data_files
            )
        ]

    def _read_data(self, mixture: Mixture) -> tuple[Rows, Rows | None]:
        """The rows to train on and, if the run evaluates, the rows for that."""
        script, setting = self._script, "`dataset_columns: %s`"
        text = (self.args.dataset_text_field,) if hasattr(self.args, "dataset_text_field") else ()
        if mixture.datasets:
            if script.dataset_columns:
                raise UsageError("`dataset_columns` is for `dataset_name`. Give each of `datasets` its own `columns`.")
            if script.dataset_name:
                ranks.report("The recipe has both `datasets` and `dataset_name`. As in TRL, `dataset_name` is ignored.")
            source, setting = "The `datasets` mixture", "`columns: %s` in each"
            splits: Mapping[str, Rows] = {"train": read_mixture(mixture, text, self.recipe.encoding)}
        elif source := script.dataset_name:
            columns = Columns(script.dataset_columns, text)
            splits = read_splits(source, script.dataset_config, columns, script.dataset_streaming, self.recipe.encoding)
        else:
            raise UsageError("The recipe names no data. Set `dataset_name` to a file, a folder or a Hub name.")
        train, test = split_of(splits, script.dataset_train_split, source), None
        evaluates = self.args.eval_strategy != "no"
        lacks_test = evaluates and script.dataset_test_split not in splits
        if mixture.test_split_size is not None and (mixture.datasets or lacks_test):
            # TRL's split has no seed: each rank, and each resume, would get other rows.
            with explained("`test_split_size`", ValueError, AttributeError):
                parts = train.train_test_split(mixture.test_split_size, seed=self.args.seed)
            train, test = parts["train"], parts["test"] if evaluates else None
        elif lacks_test:
            raise UsageError(
                f"`eval_strategy` needs a `{script.dataset_test_split}` split, and {source} has {listed(splits)}. "
                "Set `dataset_test_split`, or `test_split_size` to hold out some training rows."
            )
        elif evaluates:
            test = split_of(splits, script.dataset_test_split, source)
        formats = (*self.formats, text) if text else self.formats
        for rows in (train, test):
            if rows is not None:
                check_columns(source, rows.column_names, f"The `{self.recipe.trainer}` trainer", formats, setting)
        return train, test


class _MetricCheck(TrainerCallback):
    """Finds a misnamed `metric_for_best_model` by evaluating one batch, once the plugins have added their metrics."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self._trainer, self._name = trainer, name

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        rows, count = self._trainer.eval_dataset, args.eval_batch_size * args.world_size
        with Patches() as patches, suppress(CannotEvaluate):
            few = rows.take(min(count, len(rows)) if hasattr(rows, "__len__") else count)
            patches.set(self._trainer, "eval_dataset", few)
            metrics = evaluate_silently(self._trainer, args.seed)
            names = [key.removeprefix("eval_") for key in metrics if key.startswith("eval_")]
            if self._name not in names:
                raise UsageError(f"`metric_for_best_model` is `{self._name}`, and the evaluation has {listed(names)}.")


class SFTJob(TRLJob):
    classes = (Script, SFTConfig, ModelConfig, Mixture)
    trainer = "SFTTrainer"
    formats, side_formats = _SUPERVISED, _SUPERVISED

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        text, mapped = self.args.dataset_text_field, self._script.dataset_columns
        self.rows = {split: only_supervised(rows, text, mapped) for split, rows in self.rows.items()}
        check_one_kind(self.rows["train"], ("prompt", "completion"))
        check_texts(self.rows["train"], text)


class DPOJob(TRLJob):
    classes = (Script, DPOConfig, ModelConfig, Mixture)
    trainer = "DPOTrainer"
    formats, side_formats = _PREFERENCES, _PREFERENCES + _SUPERVISED

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.rows = {split: only_preferences(rows) for split, rows in self.rows.items()}
        check_one_kind(self.rows["train"], ("prompt", "chosen", "rejected"))
        # TRL looks at these in its first pass, and lists them only in its help.
        described = next(each.metadata["help"] for each in fields(DPOConfig) if each.name == "loss_type")
        if "sigmoid" in (known := re.findall(r"`'(\w+)'`", described)):
            for name in self.args.loss_type:
                check_known("loss_type", name, known)
