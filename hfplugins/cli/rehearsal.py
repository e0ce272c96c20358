"""Building a job's trainer on a model without weights, so that what it or a plugin would refuse is refused now."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import datasets
import torch
from datasets import Dataset
from jinja2 import TemplateError
from peft import PeftModel
from transformers import Trainer
from trl import ModelConfig, get_peft_config

from ..data.sources import Rows
from ..distributed.layouts import Layout
from ..distributed.weights import Update, Weights
from ..errors import UsageError
from ..integration import limits
from ..integration.dry_run import dry_run, forbid_passes, need_weights, until_weights_are_needed
from ..lm.answering import Answerer
from ..lm.loading import load_tokenizer
from ..messages import explained
from ..methods.safe_lora import SafeLoraCallback, lora_layers
from ..plugin import Plugin
from ..ppo.plugins import PPOHost
from .arguments import check_planned_deepspeed
from .jobs.base import Job
from .models import reconcile
from .weightless import find_model, weightless

# The errors with which TRL's trainers refuse their settings or rows.
REFUSALS = (ValueError, OSError, ImportError, NotImplementedError, TemplateError)

_SAMPLED_ROWS = 64
_LONG_RUN = 10**6  # steps, where their number is not known
# Settings that would reach beyond this process or its scratch folder, or need the weights.
_CONTAINED = {
    "push_to_hub": False,
    "report_to": "none",
    "use_cpu": True,
    "tf32": None,
    "disable_tqdm": True,
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "dataloader_persistent_workers": False,
    "dataloader_multiprocessing_context": None,
    "dataset_num_proc": None,
    "enable_jit_checkpoint": False,
    "model_init_kwargs": None,
}
_ON_ONCE_BUILT = ("precompute_ref_log_probs", "activation_offloading")  # which need weights, or a GPU


class Rehearsal:
    """`checked` and `unchecked` say how far it got."""

    def __init__(self, job: Job, model: ModelConfig | None) -> None:
        """`model` has the keys of an adapter, if the job trains one."""
        self._job = job
        self._adapter, self._config = find_model(job.model_name, job.hub)
        if self._adapter is not None:
            self._adapter.inference_mode = False
            if model is not None:
                reconcile(self._adapter, model, job.given)
        elif model is not None:
            with explained("The adapter's settings", ValueError):
                self._adapter = get_peft_config(model)
        self._tokenizer = load_tokenizer([job.model_name, self._config.name_or_path], **job.hub)
        self.checked: list[str] = []
        self.unchecked: list[str] = []
        self._plugins = [entry.callback for entry in job.plugins if isinstance(entry.callback, Plugin)]
        self._passive = [entry.callback for entry in job.plugins if not entry.is_built_in]
        self._projections = [plugin for plugin in self._plugins if isinstance(plugin, SafeLoraCallback)]
        self._passive += self._projections  # whose set-up would fetch other models' weights
        others = [name for each in self._projections for name in (each.base_model, each.aligned_model) if name]
        self.models = list(dict.fromkeys([job.model_name, *job.other_models, *map(str, others)]))
        for name in self.models[1:]:
            find_model(name, job.hub | {"revision": None})

    def with_trl(self, cls: type, train: Rows, evaluation: Rows | None) -> None:
        given = self._job.fill(self._job.classes[1])  # the trainer gets other arguments, and changes them
        with self._building(cls.__name__) as args:
            options = {"peft_config": self._adapter, "eval_dataset": evaluation and _sample(evaluation)}
            if hasattr(given, "beta") and not self._adapter:  # DPO would load its reference
                options["ref_model"] = self._model(None)
            if not hasattr(self._config, "vision_config"):  # otherwise TRL loads a processor
                options["processing_class"] = self._tokenizer
            trainer = cls(model=self._model(None), args=args, train_dataset=_sample(train), **options)
            vars(trainer.args).update({key: getattr(given, key, False) for key in _ON_ONCE_BUILT})
            trainer.precompute_ref_logps = trainer.args.precompute_ref_log_probs
            if isinstance(trainer.train_dataset, Dataset) and len(trainer.train_dataset) == 0:
                raise UsageError("Of the rows that were tried, none has a token to learn from. Raise `max_length`.")
            batch = next(iter(trainer.get_train_dataloader()))
            self.checked.append(f"{cls.__name__} takes the settings, and a sample of up to {_SAMPLED_ROWS} rows")
            steps = given.max_steps
            if steps < 0:
                batches = math.ceil(len(train) / (given.per_device_train_batch_size * self._job.backend.processes))
                steps = math.ceil(given.num_train_epochs * math.ceil(batches / given.gradient_accumulation_steps))
            # Packing makes the run shorter, so a plugin that finds it too short is right all the same.
            self._run(trainer, batch, steps, quiet=given.max_steps < 0 and getattr(given, "packing", False))

    def with_own_loss(self, cls: type[Trainer], evaluation: Rows | None = None, **settings: Any) -> None:
        """For a trainer whose constructor runs the model. It gets only its loss, and the `settings` that it sets."""
        self.unchecked.append(f"what {cls.__name__} itself checks once the model is loaded")
        with self._building(cls.__name__) as args:
            vars(args).update(settings)
            trainer, model = object.__new__(cls), self._model(self._adapter)
            Trainer.__init__(trainer, model, args, eval_dataset=evaluation, processing_class=self._tokenizer)
            self._run(trainer, {"pairs": torch.tensor([0])}, _LONG_RUN, quiet=True)

    def with_ppo(self) -> None:
        if self._adapter is not None and getattr(self._config, "is_encoder_decoder", False):
            self._adapter.task_type = "SEQ_2_SEQ_LM"
        self.unchecked.append("what the trainer checks once the model is loaded, such as the rows' lengths")
        with self._refusals("The model"):
            forbid_passes(model := self._model(self._adapter))
            self._check_projections(model)
            for entry in self._job.plugins:
                if isinstance(entry.callback, Plugin) and entry.callback not in self._passive:
                    with until_weights_are_needed():
                        host: Any = _DryPPOHost(entry.name, model, self._tokenizer)
                        entry.callback.setup(host)
            self._note_plugins()

    def _model(self, adapter: Any) -> Any:
        return weightless(self._config, adapter, self._job.hub["trust_remote_code"])

    def _run(self, trainer: Trainer, batch: Any, steps: int, *, quiet: bool) -> None:
        backend = self._job.backend
        if not self._plugins:
            return
        is_copied = backend.name == "ddp" and isinstance(trainer.model, PeftModel)
        limits.check_node_disks(trainer.args, backend.machines, adapter_under_ddp=is_copied)
        trainer.state.max_steps = steps
        trainer.args.gradient_accumulation_steps *= backend.processes  # so that a step has as many rows
        self._check_projections(trainer.model)
        dry_run(trainer, self._plugins, batch, passive=self._passive, check_layout=backend.check_layout, quiet=quiet)
        self._note_plugins()

    def _check_projections(self, model: Any) -> None:
        if self._projections:
            lora_layers(model)
            self._job.backend.check_layout()

    def _note_plugins(self) -> None:
        if built_in := [entry.name for entry in self._job.plugins if entry.is_built_in]:
            self.checked.append(f"{', '.join(built_in)}: nothing refused by this model, trainer and back end")
            self.unchecked.append("what the plugins find when they run the model")
        if own := [entry.name for entry in self._job.plugins if not entry.is_built_in]:
            self.unchecked.append(f"the hooks of {', '.join(own)}, which were not called")

    @contextmanager
    def _building(self, name: str) -> Iterator[Any]:
        """Gives the job's arguments, but for a trainer that leaves no trace."""
        job = self._job
        with ExitStack() as stack:
            if not datasets.are_progress_bars_disabled():
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            args = job.fill(job.classes[1], output_dir=folder, **_CONTAINED, **dict.fromkeys(_ON_ONCE_BUILT, False))
            if job.backend.deepspeed is not None:
                check_planned_deepspeed(job.backend.deepspeed, args, job.backend.processes)
            with self._refusals(name):
                yield args

    @contextmanager
    def _refusals(self, name: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            if isinstance(error, REFUSALS) and not re.search(r"\bmeta (tensor|device)", str(error), re.IGNORECASE):
                raise UsageError(f"{name} cannot be built: {error}") from error
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self.unchecked.append(f"{name} and the plugins on it, as it failed without weights ({cause:.200})")


class _DryPPOHost(PPOHost):
    measure = need_weights

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.model, self._tokenizer = name, model, tokenizer
        self.step, self.total_steps, self.rows_per_step = 0, _LONG_RUN, 1

    @cached_property
    def weights(self) -> Weights:
        return Weights(Layout(self.model), {}, Update(), torch.device("cpu"))

    @cached_property
    def answerer(self) -> Answerer:
        device = torch.device("cpu")
        return Answerer(self.model, self._tokenizer, device=device, batch_size=1, running=nullcontext, training_data=[])

    def report(self, message: str) -> None:
        """Dropped, since the sizes are not the run's."""

    def set_reference(self, snapshot: Any) -> None:
        """PPO always has one."""


def _sample(rows: Rows) -> Rows:
    """In memory, so that nothing that is made of it is cached."""
    if not isinstance(rows, Dataset):
        return rows.take(_SAMPLED_ROWS)
    table = rows.with_format("arrow")[list(range(0, len(rows), math.ceil(len(rows) / _SAMPLED_ROWS)))]
    return Dataset(table, rows.info)
