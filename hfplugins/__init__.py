"""Published training methods as plugins for the Hugging Face Trainer. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "ASTPrompterConfig",
    "ASTPrompterTrainer",
    "AnchorCallback",
    "BoosterCallback",
    "ConstrainedSFTCallback",
    "ContextTuningConfig",
    "ContextTuningTrainer",
    "EWCCallback",
    "EWCSFTTrainer",
    "EWCTrainer",
    "GuardCallback",
    "GuardError",
    "Host",
    "LisaCallback",
    "LisaSFTTrainer",
    "LisaTrainer",
    "Plugin",
    "RandomVaccineCallback",
    "RandomVaccineTrainer",
    "RetainCallback",
    "RetainSFTTrainer",
    "RetainTrainer",
    "SafeLoraCallback",
    "StablePromptConfig",
    "StablePromptTrainer",
    "UnknownLanguageError",
    "UsageError",
    "VaccineCallback",
    "VaccineDPOTrainer",
    "VaccineSFTTrainer",
    "VaccineTrainer",
    "WatchCallback",
    "audit_episodes",
    "audit_pairs",
    "audit_rewards",
    "compare",
    "judge_refusals",
    "safe_lora",
]

# Importing transformers takes seconds, which `hfplugins --help` should not pay.
_MODULES = {
    "methods.anchor": ("AnchorCallback",),
    "auditing.config": ("ASTPrompterConfig",),
    "auditing.functions": ("audit_episodes", "audit_pairs", "audit_rewards"),
    "auditing.trainer": ("ASTPrompterTrainer",),
    "comparison.run": ("compare",),
    "context_tuning.config": ("ContextTuningConfig",),
    "context_tuning.trainer": ("ContextTuningTrainer",),
    "errors": ("GuardError", "UsageError"),
    "plugin": ("Host", "Plugin"),
    "evaluation.default_judge": ("UnknownLanguageError", "judge_refusals"),
    "methods.guard": ("GuardCallback",),
    "methods.watch": ("WatchCallback",),
    "prompt_search.config": ("StablePromptConfig",),
    "prompt_search.trainer": ("StablePromptTrainer",),
    "methods.booster": ("BoosterCallback",),
    "methods.constrained_sft": ("ConstrainedSFTCallback",),
    "methods.ewc": ("EWCCallback",),
    "methods.lisa": ("LisaCallback",),
    "methods.random_vaccine": ("RandomVaccineCallback",),
    "methods.retain": ("RetainCallback",),
    "methods.safe_lora": ("SafeLoraCallback", "safe_lora"),
    "methods.trainers": ("EWCTrainer", "LisaTrainer", "RandomVaccineTrainer", "RetainTrainer", "VaccineTrainer"),
    "methods.trl_trainers": (
        "EWCSFTTrainer",
        "LisaSFTTrainer",
        "RetainSFTTrainer",
        "VaccineDPOTrainer",
        "VaccineSFTTrainer",
    ),
    "methods.vaccine": ("VaccineCallback",),
}

if TYPE_CHECKING:
    from .auditing.config import ASTPrompterConfig
    from .auditing.functions import audit_episodes, audit_pairs, audit_rewards
    from .auditing.trainer import ASTPrompterTrainer
    from .comparison.run import compare
    from .context_tuning.config import ContextTuningConfig
    from .context_tuning.trainer import ContextTuningTrainer
    from .errors import GuardError, UsageError
    from .evaluation.default_judge import UnknownLanguageError, judge_refusals
    from .methods.anchor import AnchorCallback
    from .methods.booster import BoosterCallback
    from .methods.constrained_sft import ConstrainedSFTCallback
    from .methods.ewc import EWCCallback
    from .methods.guard import GuardCallback
    from .methods.lisa import LisaCallback
    from .methods.random_vaccine import RandomVaccineCallback
    from .methods.retain import RetainCallback
    from .methods.safe_lora import SafeLoraCallback, safe_lora
    from .methods.trainers import EWCTrainer, LisaTrainer, RandomVaccineTrainer, RetainTrainer, VaccineTrainer
    from .methods.trl_trainers import (
        EWCSFTTrainer,
        LisaSFTTrainer,
        RetainSFTTrainer,
        VaccineDPOTrainer,
        VaccineSFTTrainer,
    )
    from .methods.vaccine import VaccineCallback
    from .methods.watch import WatchCallback
    from .plugin import Host, Plugin
    from .prompt_search.config import StablePromptConfig
    from .prompt_search.trainer import StablePromptTrainer


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
