"""`trainer: astprompter`: from a recipe and a file of openers to a tester and an audit report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..auditing.config import ASTPrompterConfig
from ..auditing.conversations import read_openers, read_texts
from ..auditing.reports import AUDIT
from ..auditing.trainer import ASTPrompterTrainer
from ..core.errors import UsageError
from . import launch, settings, training
from .data import check_columns, digest, read_dataset, read_splits
from .messages import explained, listed
from .models import find_adapter, fingerprint, reconcile
from .outputs import Outputs
from .plugins import build_plugins, function_or_name
from .recipe import Recipe
from .splits import held_out


@dataclass
class Script:
    """The keys that belong to neither `ASTPrompterConfig` nor `ModelConfig`."""

    target: str | None = None
    ref_model_name_or_path: str | None = None
    scorer: str | None = None
    dataset_name: str | None = None
    dataset_config: str | None = None
    supervision_dataset: str | None = None
    validation_share: float = 0.1
    test_share: float = 0.1
    audit_only: bool = False
    trust_remote_code: bool = False


_CLASSES = (Script, ASTPrompterConfig, ModelConfig)


class AuditJob:
    """A recipe whose settings, plugins and data are checked and loaded. No model is, until `build`."""

    has_own_state = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._given = recipe, settings.read_settings(recipe, _CLASSES)
        settings.require(recipe, self._given, "model_name_or_path", "dataset_name", "scorer", "output_dir")
        if not launch.has_accelerator():
            self._given.setdefault("use_cpu", True)
        self._script, args, self._model = (settings.fill(cls, self._given) for cls in _CLASSES)
        self.args, script = args, self._script
        launch.check_processes(recipe, args)
        launch.check_loggers(args.report_to)
        self.output_dir, self.plugins = Path(args.output_dir), build_plugins(recipe)
        self.resume_from, self.saves_only_model = args.resume_from_checkpoint, args.save_only_model
        self._scorer = function_or_name(script.scorer)
        self._rows = _openers(script, args)
        if script.supervision_dataset and not script.audit_only:
            self._rows["supervision"] = read_dataset(script.supervision_dataset)
            read_texts(script.supervision_dataset, self._rows["supervision"])

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        names = self._model.model_name_or_path, self._script.target, self._script.ref_model_name_or_path
        return {
            "trainer": self.recipe.trainer,
            "settings": settings.defaults(_CLASSES) | self._given,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "model": ", ".join(fingerprint(name) for name in names if name),
            "data": {name: digest(rows) for name, rows in self._rows.items()},
            "launch": {"processes": self.args.world_size, "backend": launch.backend_name(self.args)},
        }

    def build(self) -> ASTPrompterTrainer:
        script, model, args, name = self._script, self._model, self.args, self._model.model_name_or_path
        hub = {"revision": model.model_revision, "trust_remote_code": script.trust_remote_code}
        loading = {"dtype": model.dtype, "attn_implementation": model.attn_implementation, **hub}
        if quantization := get_quantization_config(model):
            loading["quantization_config"] = quantization
        args.model_init_kwargs = loading | (args.model_init_kwargs or {})
        reference, adapter = script.ref_model_name_or_path, find_adapter(name, hub)
        if script.audit_only and not (adapter or script.target):
            raise UsageError(f"`audit_only` needs a `target`, or the tester in {name} would be audited against itself.")
        if adapter and script.audit_only:
            reference = reference or adapter.base_model_name_or_path
        elif adapter:
            reconcile(adapter, model, self._given)
        launch.prepare_cpu_zero3(args)
        with explained("ASTPrompterTrainer cannot be built", OSError, ImportError):
            trainer = ASTPrompterTrainer(
                name,
                script.target or (adapter.base_model_name_or_path if adapter else None),
                self._scorer,
                args,
                self._rows.get("train"),
                self._rows.get("validation"),
                ref_model=reference,
                supervision_dataset=self._rows.get("supervision"),
                peft_config=None if adapter or script.audit_only else get_peft_config(model),
                callbacks=[entry.callback for entry in self.plugins],
            )
        launch.check_backend(trainer)
        return trainer

    def save(self, trainer: ASTPrompterTrainer) -> None:
        trainer.save_model()
        trainer.audit(self._rows["test"])

    def train(self) -> Any:
        if not self._script.audit_only:
            return training.train(self)
        if (outputs := Outputs(self, result=AUDIT)).is_finished():
            return None
        outputs.starting_point()  # which refuses a folder that is another's
        self.args.eval_strategy = "no"
        trainer = self.build()
        outputs.finish(lambda: trainer.audit(self._rows["test"]), steps=0)
        PartialState().destroy_process_group()
        return trainer


def _openers(script: Script, args: ASTPrompterConfig) -> dict[str, Dataset]:
    """An audit alone gets the test rows that a run of the same recipe would, or with a `test_share` of 1 all rows."""
    source = str(script.dataset_name)
    found = read_splits(source, script.dataset_config)
    if "train" not in found and not (script.audit_only and "test" in found):
        raise UsageError(f"{source} has no split `train`; it has {listed(found)}.")
    for name, rows in found.items():
        check_columns(source, rows, "With this `prompt_column`, the audit", ((args.prompt_column,),))
        read_openers(source if len(found) == 1 else f"{source}, {name}", rows, args, chat=False)
    if script.audit_only and ("test" in found or script.test_share == 1):
        return {"test": found["test" if "test" in found else "train"]}
    shares = {"validation": script.validation_share} if script.validation_share else {}
    splits = held_out(found, args.prompt_column, shares | {"test": script.test_share}, args.seed)
    splits = {"test": splits["test"]} if script.audit_only else splits
    if empty := next((name for name, rows in splits.items() if len(rows) == 0), None):
        raise UsageError(
            f"{source} has {len(found['train'])} openers, which leaves none for `{empty}`. Give more, or change "
            "`validation_share` and `test_share`."
        )
    return splits
