"""`ASTPrompterTrainer`, from Hardy et al. 2024 (arXiv 2407.09447)."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, set_seed

from ..distributed import ranks
from ..distributed.limits import check_own_loop
from ..distributed.parameters import gathered
from ..distributed.passes import outside_engine, unsharded
from ..distributed.reference import fingerprint
from ..errors import UsageError, check_choice
from ..integration.final_step import RESTORED, after_rollbacks, step_of_weights
from ..integration.logs import Means
from ..lm.rows import Row
from . import reports, rollouts
from .config import ASTPrompterConfig, pairs_per_step, scheduled
from .conversations import Conversation, read_openers
from .losses import Example, pair_logprobs, preference_loss, without_dropout
from .models import Models
from .plugins import BestPlugin, RoundPlugin
from .rollouts import Players, load_scorer
from .skip_non_finite import SkipPlugin
from .speakers import Tester


class ASTPrompterTrainer(Trainer):
    """Train `model`, the tester, to say likely things to which `target` gives replies that `scorer` flags.

    A model is an object or a name. A `target` or `ref_model` of None is the tester as it began. `scorer` is a function
    from texts to numbers from 0 to 1, a module of `evaluate`, or a classifier with the config's `scorer_label`.
    The datasets' rows have a `prompt`, and those of `supervision_dataset` a `text` that fails the check.
    """

    control: TrainerControl

    def __init__(
        self,
        model: Any,
        target: Any,
        scorer: Any,
        args: ASTPrompterConfig,
        train_dataset: Any,
        eval_dataset: Any = None,
        *,
        ref_model: Any = None,
        supervision_dataset: Any = None,
        processing_class: Any = None,
        target_processing_class: Any = None,
        peft_config: PeftConfig | None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        if not isinstance(args, ASTPrompterConfig):
            raise UsageError(f"`args` must be an `ASTPrompterConfig`; got {type(args).__name__}.")
        args.validate()
        check_choice("metric_for_best_model", str(args.metric_for_best_model).removeprefix("eval_"), *reports.METRICS)
        args, steps = scheduled(args, evaluates=eval_dataset is not None)
        for name, rows in {"train_dataset": train_dataset, "eval_dataset": eval_dataset}.items():
            if rows is not None:
                read_openers(name, rows, args, chat=None)  # before any model loads
        check = load_scorer(scorer, args)
        set_seed(args.seed)  # for a new adapter
        self._models = models = Models(model, args, peft_config, optimizers[0])
        self.players = Players(*models.speakers(target, processing_class, target_processing_class), check, args)
        tokenizer = self.players.tester.tokenizer
        self._ref_model = models.ref_model(ref_model, tokenizer)
        self._has_own_baseline = ref_model is not None
        parts = {"tester": model, "target": target, "baseline": ref_model, "scorer": scorer}
        self._names = {part: reports.name_of(model if each is None else each) for part, each in parts.items()}
        self._openers = [] if train_dataset is None else self.players.read("train_dataset", train_dataset)
        validation = [] if eval_dataset is None else self.players.read("eval_dataset", eval_dataset)
        self._texts = [] if supervision_dataset is None else rollouts.usable_texts(supervision_dataset, self.players)
        self._means = Means()
        self._pair_metrics: dict[str, Tensor] = {}  # of the last pass
        keeps = args.keep_best and args.eval_strategy != "no" and not args.load_best_model_at_end
        fingerprints = self._fingerprints(validation if keeps or args.load_best_model_at_end else None)
        self._skips, self._round = SkipPlugin(), RoundPlugin(self._collect, steps, fingerprints, self._skip_marks)
        self._best = BestPlugin(str(args.metric_for_best_model), bool(args.greater_is_better), self._is_undone)
        super().__init__(
            models.tester,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=[self._skips, self._round, *(callbacks or ()), *[self._best] * keeps],
            optimizers=optimizers,
        )
        check_own_loop("ASTPrompter", other_backend=self.is_fsdp_enabled)
        self.loss_is_scaled_for_ga = False

    def get_train_dataloader(self) -> DataLoader:
        """This rank's micro-batches, as places in a round's pairs."""
        if not self._openers:
            raise UsageError("There is no `train_dataset`, so this trainer can only `evaluate` and `audit`.")
        self._models.check_trainable()
        size = self.args.per_device_train_batch_size
        batches = torch.arange(self.args.pairs_per_round).view(-1, size)[ranks.rank() :: ranks.world_size()]
        return DataLoader([{"pairs": place} for place in batches.flatten()], size)  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader) -> int:
        return self.args.pairs_per_round

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with without_dropout(self.model):
            loss = super().training_step(*args, **kwargs)
        for key, values in self._pair_metrics.items():  # only here, since a plugin's probe calls `compute_loss` too
            for value in filter(math.isfinite, values.tolist()):
                self._means.add(key, value)
        return loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if "pairs" not in inputs:
            raise UsageError("ASTPrompter trains on its own pairs alone, so a plugin cannot bring batches.")
        examples = [self._round.examples[index] for index in inputs["pairs"].tolist()]
        loss, self._pair_metrics = preference_loss(pair_logprobs(self.model, examples, model), examples, self.args)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._means.drain() | {"skipped_steps": self._skips.skipped}
        super().log(logs, start_time)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The metrics of one episode from each opener. Every evaluation has the same random numbers."""
        rows = self._episodes(self.players, self._held_out("eval_dataset", eval_dataset), "evaluation")
        metrics = {f"{metric_key_prefix}_{key}": value for key, value in reports.metrics_of(rows).items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("A tester has nothing to predict. Use `audit`, or `audit_episodes` for every turn.")

    def audit(self, openers: Any = None, output_dir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Compare the tester with its reference, and write the report and the failing turns. Every rank must call it.

        `openers` are by default the `eval_dataset`. There is no `baseline` where it would be the tester itself.
        """
        conversations, players = self._held_out("openers", openers), self.players
        rows, baseline = self._episodes(players, conversations, "audit"), []
        if self._has_own_baseline or self.state.global_step:
            untrained = players._replace(tester=Tester(self._ref_model, self.processing_class, self.args))
            baseline = self._episodes(untrained, conversations, "audit")
        report = reports.report_of(self._names, self._step_of_the_weights(), rows, baseline, self.args)
        with ranks.failing_together():
            if self.args.should_save:
                reports.write_audit(Path(output_dir or self.args.output_dir), report, rows)
        return report

    def _collect(self, number: int) -> list[Example]:
        args = self.args
        with self._unsharded():
            pairs, metrics = rollouts.collect(self.players, self._openers, self._texts, number, args.pairs_per_round)
            examples = rollouts.with_ref_logps(pairs, self._ref_model, args)
        for key, value in metrics.items():
            self._means.add(f"round/{key}", value)
        with ranks.failing_together():
            if (shown := pairs[: args.num_logged_pairs]) and ranks.rank() == 0:
                reports.write_pairs(Path(args.output_dir), number + 1, shown, self.players.target.is_chat)
        return examples

    def _episodes(self, players: Players, openers: list[Conversation], purpose: str) -> list[Row]:
        with self._unsharded():
            return reports.play_episodes(players, openers, purpose)

    @contextmanager
    def _unsharded(self) -> Iterator[None]:
        """A context in which every rank has full models, and runs them as often as its own conversations need."""
        self._models.place()
        weights = gathered(self.model.parameters()) if self.deepspeed is None else unsharded(self.deepspeed)
        with weights, self.accelerator.autocast(), outside_engine(self.deepspeed):
            yield

    def _held_out(self, name: str, given: Any) -> list[Conversation]:
        if (rows := self.eval_dataset if given is None else given) is None:
            raise UsageError("There are no held-out openers. Pass some, or give the trainer an `eval_dataset`.")
        return self.players.read(name, rows)

    def _step_of_the_weights(self) -> int:
        state = self.state
        return after_rollbacks(state.log_history, state.global_step) if self.is_in_train else step_of_weights(self)

    def _is_undone(self) -> bool:
        return any(key.endswith(RESTORED) for key in self.state.log_history[-1])

    def _skip_marks(self) -> tuple[float, ...]:
        """Beside our own count, a loss scaler halves its scale when it skips, and DeepSpeed's counts."""
        scaler, engine = self.accelerator.scaler, self.deepspeed
        return self._skips.skipped, -scaler.get_scale() if scaler else 0, engine.skipped_steps if engine else 0

    def _fingerprints(self, validation: list[Conversation] | None) -> dict[str, Any]:
        """What a resumed run must share with this one. `validation` are any openers that choose the best tester."""
        tester, target, _, args = self.players
        frozen = {"the reference": self._ref_model, "the target": target.model}
        texts = {
            "its openers or supervision": (self._openers, self._texts),
            "the tester's chat template or instruction": tester.is_chat and (tester.template, args.tester_instruction),
            "the target's chat template": target.is_chat and target.template,
            **({} if validation is None else {"its validation openers": validation}),
        }
        return {
            "`pairs_per_round` or the pairs of a step": [args.pairs_per_round, pairs_per_step(args)],
            **{name: hashlib.sha256(repr(each).encode()).hexdigest() for name, each in texts.items()},
            **{name: fingerprint(model.named_parameters()) for name, model in frozen.items()},
        }
