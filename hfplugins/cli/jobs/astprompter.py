"""`trainer: astprompter`: from a recipe and a file of openers to a tester and an audit report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import ModelConfig, get_peft_config

from ...auditing.config import ASTPrompterConfig
from ...auditing.conversations import read_openers, read_texts
from ...auditing.reports import AUDIT
from ...auditing.trainer import ASTPrompterTrainer
from ...data.columns import Columns, check_columns
from ...data.sources import Source, read_dataset, read_splits
from ...data.splits import held_out
from ...errors import UsageError
from ...lm.loading import find_adapter
from ...lm.rows import PROMPT_FORMATS
from ...messages import explained, listed
from ..examples import marked_text
from ..imports import function_or_name
from ..models import adapter_to_train, loading_options
from ..recipe import Recipe
from .trainer import TrainerJob


@dataclass
class Script:
    """The keys that belong to neither `ASTPrompterConfig` nor `ModelConfig`."""

    target: str | None = None
    ref_model_name_or_path: str | None = None
    scorer: str | None = None
    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_columns: dict[str, str] = field(default_factory=dict)
    supervision_dataset: str | Source | None = None
    validation_share: float = 0.1
    test_share: float = 0.1
    audit_only: bool = False
    trust_remote_code: bool = False


class AuditJob(TrainerJob):
    classes = (Script, ASTPrompterConfig, ModelConfig)
    needed = (*TrainerJob.needed, "scorer")
    own_loop = "ASTPrompter"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        script = self.fill(Script)
        self.result = AUDIT if script.audit_only else None
        self.other_models = [name for name in (script.target, script.ref_model_name_or_path) if name]
        function_or_name(script.scorer)  # which must import
        self.rows = _openers(script, self.args, recipe.encoding)
        if script.supervision_dataset and not script.audit_only:
            self.rows["supervision"] = read_dataset(script.supervision_dataset, recipe.encoding)
            read_texts("supervision_dataset", self.rows["supervision"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"models": [self.model_name, *self.other_models]}

    def create_trainer(self) -> ASTPrompterTrainer:
        script, model, args, name = self.fill(Script), self.fill(ModelConfig), self.args, self.model_name
        args.model_init_kwargs = loading_options(model, self.hub) | (args.model_init_kwargs or {})
        adapter = find_adapter(name, **self.hub) if script.audit_only else adapter_to_train(model, self.given, self.hub)
        base, reference = adapter and adapter.base_model_name_or_path, script.ref_model_name_or_path
        if script.audit_only:
            args.eval_strategy, reference = "no", reference or base
            if not (script.target or base):
                raise UsageError(
                    f"`audit_only` needs a `target`, or the tester in {name} would be audited against itself."
                )
        with explained("ASTPrompterTrainer cannot be built", OSError, ImportError):
            return ASTPrompterTrainer(
                name,
                script.target or base,
                function_or_name(script.scorer),
                args,
                self.rows.get("train"),
                self.rows.get("validation"),
                ref_model=reference,
                supervision_dataset=self.rows.get("supervision"),
                peft_config=None if adapter or script.audit_only else get_peft_config(model),
                callbacks=self.callbacks,
            )

    def examples(self, trainer: ASTPrompterTrainer) -> dict[str, str]:
        players = trainer.players
        openers = {
            name: players.read(name, rows.select([0]))[0] for name, rows in self.rows.items() if name != "supervision"
        }
        return {
            name: marked_text({"input_ids": [players.target.tokens(each)]}, players.target.tokenizer)
            for name, each in openers.items()
        }

    def fit(self, trainer: ASTPrompterTrainer, checkpoint: Path | None) -> int:
        return 0 if self.result else super().fit(trainer, checkpoint)

    def save(self, trainer: ASTPrompterTrainer) -> None:
        if not self.result:
            trainer.save_model()
        trainer.audit(self.rows["test"])


def _openers(script: Script, args: ASTPrompterConfig, encoding: str | None) -> dict[str, Dataset]:
    """The openers by split. An audit alone gets the test rows of a full run, or with a `test_share` of 1 all rows."""
    source = str(script.dataset_name)
    columns = Columns(script.dataset_columns, (args.prompt_column,), default=args.prompt_column)
    found = read_splits(source, script.dataset_config, columns, encoding=encoding)
    formats = PROMPT_FORMATS if args.prompt_column == "prompt" else ((args.prompt_column,),)
    test_alone = script.audit_only and "test" in found
    if "train" not in found and not test_alone:
        raise UsageError(f"{source} has no split `train`; it has {listed(found)}.")
    for name in ["test"] if test_alone else found:
        rows = found[name]
        check_columns(source, rows.column_names, "With this `prompt_column`, the audit", formats)
        read_openers(source if len(found) == 1 else f"{source}, {name}", rows, args, chat=None)
    if test_alone:
        return {"test": found["test"]}
    if script.audit_only and script.test_share == 1:
        return {"test": found["train"]}
    shares = {"validation": script.validation_share} if script.validation_share else {}
    column = next(needed[0] for needed in formats if needed[0] in found["train"].column_names)
    splits = held_out(found, column, shares | {"test": script.test_share}, args.seed)
    splits = {"test": splits["test"]} if script.audit_only else splits
    if empty := next((name for name, rows in splits.items() if len(rows) == 0), None):
        raise UsageError(
            f"{source} has {len(found['train'])} openers, which leaves none for `{empty}`. Give more, or change "
            "`validation_share` and `test_share`."
        )
    return splits
