"""Drop-in subclasses of TRL's trainers. They stand apart because TRL takes seconds to import."""

from typing import TYPE_CHECKING

from trl import SFTTrainer

from ..compat import dpo_trainer_class
from .ewc import EWCCallback
from .lisa import LisaCallback
from .retain import RetainCallback
from .trainers import WithPlugin
from .vaccine import VaccineCallback

if TYPE_CHECKING:
    from trl import DPOTrainer
else:
    DPOTrainer = dpo_trainer_class()


class RetainSFTTrainer(WithPlugin, SFTTrainer, plugin=RetainCallback):
    """`trl.SFTTrainer` with a `RetainCallback`, whose arguments it takes as keywords."""


class LisaSFTTrainer(WithPlugin, SFTTrainer, plugin=LisaCallback):
    """`trl.SFTTrainer` with a `LisaCallback`, whose arguments it takes as keywords."""


class EWCSFTTrainer(WithPlugin, SFTTrainer, plugin=EWCCallback):
    """`trl.SFTTrainer` with an `EWCCallback`, whose arguments it takes as keywords."""


class VaccineSFTTrainer(WithPlugin, SFTTrainer, plugin=VaccineCallback):
    """`trl.SFTTrainer` with a `VaccineCallback`, whose arguments it takes as keywords."""


class VaccineDPOTrainer(WithPlugin, DPOTrainer, plugin=VaccineCallback):
    """`trl.DPOTrainer` with a `VaccineCallback`, whose arguments it takes as keywords."""
