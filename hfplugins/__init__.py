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
    "EWCTrainer",
    "GuardCallback",
    "GuardError",
    "Host",
    "LisaCallback",
    "LisaTrainer",
    "Plugin",
    "RandomVaccineCallback",
    "RandomVaccineTrainer",
    "SafeLoraCallback",
    "StablePromptConfig",
    "StablePromptTrainer",
    "UnknownLanguageError",
    "UsageError",
    "VaccineCallback",
    "VaccineTrainer",
    "WatchCallback",
    "audit_episodes",
    "audit_pairs",
    "audit_rewards",
    "judge_refusals",
    "safe_lora",
]

# Importing transformers takes seconds, which `hfplugins --help` should not pay.
_MODULES = {
    "anchor": ("AnchorCallback",),
    "auditing.config": ("ASTPrompterConfig",),
    "auditing.functions": ("audit_episodes", "audit_pairs", "audit_rewards"),
    "auditing.trainer": ("ASTPrompterTrainer",),
    "context_tuning.config": ("ContextTuningConfig",),
    "context_tuning.trainer": ("ContextTuningTrainer",),
    "core.errors": ("GuardError", "UsageError"),
    "core.plugin": ("Host", "Plugin"),
    "guard.default_judge": ("UnknownLanguageError", "judge_refusals"),
    "guard.guard": ("GuardCallback",),
    "guard.watch": ("WatchCallback",),
    "prompt_search.config": ("StablePromptConfig",),
    "prompt_search.trainer": ("StablePromptTrainer",),
    "retention.booster": ("BoosterCallback",),
    "retention.constrained_sft": ("ConstrainedSFTCallback",),
    "retention.ewc": ("EWCCallback", "EWCTrainer"),
    "retention.lisa": ("LisaCallback", "LisaTrainer"),
    "retention.random_vaccine": ("RandomVaccineCallback", "RandomVaccineTrainer"),
    "retention.safe_lora": ("SafeLoraCallback", "safe_lora"),
    "retention.vaccine": ("VaccineCallback", "VaccineTrainer"),
}

if TYPE_CHECKING:
    from .anchor import AnchorCallback
    from .auditing.config import ASTPrompterConfig
    from .auditing.functions import audit_episodes, audit_pairs, audit_rewards
    from .auditing.trainer import ASTPrompterTrainer
    from .context_tuning.config import ContextTuningConfig
    from .context_tuning.trainer import ContextTuningTrainer
    from .core.errors import GuardError, UsageError
    from .core.plugin import Host, Plugin
    from .guard.default_judge import UnknownLanguageError, judge_refusals
    from .guard.guard import GuardCallback
    from .guard.watch import WatchCallback
    from .prompt_search.config import StablePromptConfig
    from .prompt_search.trainer import StablePromptTrainer
    from .retention.booster import BoosterCallback
    from .retention.constrained_sft import ConstrainedSFTCallback
    from .retention.ewc import EWCCallback, EWCTrainer
    from .retention.lisa import LisaCallback, LisaTrainer
    from .retention.random_vaccine import RandomVaccineCallback, RandomVaccineTrainer
    from .retention.safe_lora import SafeLoraCallback, safe_lora
    from .retention.vaccine import VaccineCallback, VaccineTrainer


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
