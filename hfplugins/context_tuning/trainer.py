"""`ContextTuningTrainer`, from Lu et al. 2025 (arXiv 2507.04221)."""

import copy
import math
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import PredictionOutput

from ..compat import mark_loss_accumulated
from ..distributed import ranks
from ..distributed.engine import set_deepspeed_batches
from ..distributed.limits import check_own_loop
from ..distributed.passes import gathered_per_module
from ..errors import UsageError
from ..integration.final_step import step_of_weights
from ..isolation import Patches
from ..lm.chat_template import text_tokenizer
from ..lm.loading import load_tokenizer
from ..versions import require_prompt_learning
from . import saving
from .answering import Answerer, Baseline
from .config import ContextTuningConfig, check_config, check_visibility
from .formatting import Format
from .frozen import FrozenModel
from .model import init_tuned_model
from .scores import Scores
from .task import Task


class ContextTuningTrainer(Trainer):
    """Train the cache of the demonstrations in `train_dataset` to predict each of them while that one is hidden.

    `model` is a causal language model or its name, and is left as it is. `self.model` is a PEFT model over its weights.
    Rows have an `input`, an `output` and, to be scored, `options`. Where a method takes a `baseline`, `"icl"` answers
    from the demonstrations as they are, and `"zero_shot"` without them.
    """

    control: TrainerControl
    model: Any

    def __init__(
        self,
        model: Any,
        args: ContextTuningConfig,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        if not isinstance(args, ContextTuningConfig):
            raise UsageError(f"`args` must be a `ContextTuningConfig`; got {type(args).__name__}.")
        check_config(args)
        require_prompt_learning()
        self._frozen = frozen = FrozenModel(model, args.device)
        tokenizer = text_tokenizer(processing_class) or load_tokenizer([model, frozen.model.name_or_path])
        self.task = task = Task(train_dataset, self._format(tokenizer, args), args, frozen.model.config)
        if eval_dataset is not None:
            task.queries("eval_dataset", eval_dataset, labelled=True)
        tuned = init_tuned_model(frozen.model, task.context, args.variant)
        self._plugin = saving.ContextPlugin(task.context, args.variant, frozen.has_adapter)
        self._scores = Scores()
        super().__init__(
            tuned,
            _with_accumulation(args, len(task.rows)),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=[self._plugin, *(callbacks or ())],
            optimizers=optimizers,
        )
        check_own_loop("Context Tuning", other_backend=self.is_fsdp_enabled)
        mark_loss_accumulated(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A run that resumes keeps the tokens that it began with, wherever the config leaves that open."""
        if resume_from_checkpoint is True:
            saved = saving.newest_record(Path(self.args.output_dir))
        else:
            saved = saving.read_record(Path(resume_from_checkpoint)) if resume_from_checkpoint else None
        if saved := ranks.broadcast(saved):
            form = self._format(self.processing_class, self.args, saved)
            if form.pieces() != self.task.format.pieces():
                self._switch_format(form)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._scores.forget_tuned(self.args)
        return output

    def get_train_dataloader(self) -> DataLoader:
        """This rank's micro-batches, as numbers of pairs. With more ranks than pairs, some are empty."""
        count = self.args.gradient_accumulation_steps * ranks.world_size()
        batches = torch.arange(len(self.task.rows)).tensor_split(count)[ranks.rank() :: ranks.world_size()]
        return DataLoader([{"pairs": each} for each in batches], batch_size=None)  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader) -> int:
        return len(self.task.rows)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """This micro-batch's part of the mean over all output tokens of all pairs."""
        if "pairs" not in inputs:
            raise UsageError("Context Tuning trains on its demonstrations alone, so a plugin cannot bring batches.")
        pairs, own = self.task.context.pairs, inputs["pairs"].tolist()
        indices = own or [0]  # every rank must make the pass
        kept = torch.stack([self.task.context.mask(index, self.state.global_step, self.args) for index in indices])
        losses = model(pairs=[pairs[index] for index in indices], kept=kept)
        return losses.sum() * (bool(own) * ranks.world_size() / sum(len(output) for _, output in pairs))

    def option_losses(self, rows: Any, *, baseline: Baseline = None) -> list[list[float]]:
        """For each row, each option's mean token loss."""
        checked, examples = self.task.queries("rows", rows)
        if not checked[0].options:
            raise UsageError("The rows have no `options` to score.")
        return self._answerer(baseline).option_losses(examples)

    def generate(self, inputs: Sequence[str], *, baseline: Baseline = None) -> list[str | None]:
        """The greedy answer to each input, of at most `max_answer_tokens`. None if it never began."""
        if isinstance(inputs, str):
            raise UsageError("`inputs` must be a list of texts.")
        _, examples = self.task.queries("inputs", [{self.args.input_column: text} for text in inputs], free_text=True)
        return self._answerer(baseline).generate(examples)

    def predict(
        self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test", *, baseline: Baseline = None
    ) -> PredictionOutput:
        """The best option of each row, or its generated answer. If all rows have an output, also the metrics."""
        return self._predict(self.task.queries("test_dataset", test_dataset), metric_key_prefix, baseline)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        *,
        baseline: Baseline = None,
    ) -> dict[str, float]:
        """Accuracy; with options, the right one's loss; and with shared ones, macro-F1. A baseline's are not logged.

        Outside of training they also go into `scores.json`, beside the other ways' on the same rows.
        """
        if (dataset := self.eval_dataset if eval_dataset is None else eval_dataset) is None:
            raise UsageError("There is nothing to evaluate. Pass an `eval_dataset`.")
        queries = self.task.queries("eval_dataset", dataset, labelled=True)
        metrics = self._predict(queries, metric_key_prefix, baseline).metrics
        if not self.is_in_train:
            way = baseline or ("tuned" if self.state.global_step else "icl")  # which an untrained context is
            plain = {name.removeprefix(f"{metric_key_prefix}_"): value for name, value in metrics.items()}
            self._scores.add(self.args, queries[0], way, plain, step_of_weights(self))
        if baseline is None:
            self.log(dict(metrics))
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write a PEFT adapter, the tokenizer and the format. Every rank must call it."""
        folder = Path(output_dir or self.args.output_dir)
        record = {"variant": self.args.variant, **self.task.format.describe()}
        record["options"] = list(self.task.classes)
        record |= {"dtype": str(self._frozen.model.dtype).removeprefix("torch."), "check": self._reference_loss()}
        # In a checkpoint, the trainer would take an adapter in a subfolder for the one to resume from.
        base = None if _internal_call and output_dir else self._frozen
        saving.save(folder, self.model, self.processing_class, record, base, writes=self.args.should_save)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def push_to_hub(self, *args: Any, private: bool | None = None, **kwargs: Any) -> Any:
        """As `Trainer`'s, once `private` or `hub_private_repo` says who may see the demonstrations."""
        check_visibility(private := self.args.hub_private_repo if private is None else private)
        with Patches() as patches:
            patches.set(self.args, "hub_private_repo", private)  # an older `Trainer` takes no `private`
            return super().push_to_hub(*args, **kwargs)

    def _format(self, tokenizer: Any, args: ContextTuningConfig, saved: dict[str, Any] | None = None) -> Format:
        if not args.use_chat_template:
            return Format(tokenizer, args, saved=saved)
        with gathered_per_module(self._frozen.model):
            return Format(tokenizer, args, self._frozen.model, saved)

    def _switch_format(self, form: Format) -> None:
        """Build the model again, as other tokens make a context of another length."""
        ranks.report("The run goes on in the format that its checkpoint records.")
        self.task = task = Task(self.train_dataset, form, self.args, self._frozen.model.config)
        tuned = init_tuned_model(self._frozen.model, task.context, self.args.variant)
        tuned.active_peft_config.revision = self.model.active_peft_config.revision
        self.model = self.model_wrapped = self.callback_handler.model = tuned
        self.optimizer = self.lr_scheduler = None  # any earlier ones hold the other context
        self._plugin.context, self._scores = task.context, Scores()

    def _reference_loss(self) -> dict[str, Any]:
        """A loss by which a reader can tell that it has the right weights. Its tokens are random, and no user's."""
        example, vocabulary = self.task.demonstrations[0], self._frozen.model.config.get_text_config().vocab_size
        query = random.Random(0).choices(range(vocabulary), k=min(len(example.question), 8))
        ((loss,),) = self._answerer(None).option_losses([replace(example, question=query, answers=[query[::-1]])])
        exact = self._frozen.model.dtype == torch.float32 and self.accelerator.mixed_precision == "no"
        figures = {"loss": loss, "tolerance": loss * (2e-4 if exact else 2e-2)} if math.isfinite(loss) else {}
        return {"query_ids": query, "answer_ids": query[::-1], **figures}

    def _answerer(self, baseline: Baseline) -> Answerer:
        return Answerer(self.model, self.task, self.args, baseline, self.deepspeed)

    def _predict(self, queries: tuple[list[Any], list[Any]], prefix: str, baseline: Baseline) -> PredictionOutput:
        predictions, metrics = self._answerer(baseline).predict(*queries, require_finite=not self.is_in_train)
        return PredictionOutput(predictions, None, {f"{prefix}_{name}": value for name, value in metrics.items()})


def _with_accumulation(given: ContextTuningConfig, pairs: int) -> ContextTuningConfig:
    """A copy under which the micro-batches of an epoch make one step."""
    args, size = copy.copy(given), given.per_device_train_batch_size
    args.gradient_accumulation_steps = count = math.ceil(pairs / (size * args.world_size))
    if given.gradient_accumulation_steps not in (1, count):
        ranks.report(f"A step covers all {pairs} demonstrations, so `gradient_accumulation_steps` is {count}.")
    if args.deepspeed_plugin is not None:
        set_deepspeed_batches(args.deepspeed_plugin, size, count)
    return args
