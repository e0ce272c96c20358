"""Step time of Booster and Constrained SFT, measured as in `step_time.py`."""

from hfplugins import BoosterCallback, ConstrainedSFTCallback
from hfplugins.lm.rows import Row

from .step_time import Variants, main


def method_variants(side: list[Row]) -> Variants:
    return {
        "stock": {},
        "Booster": {"callbacks": [BoosterCallback(side)]},
        "Constrained SFT": {"callbacks": [ConstrainedSFTCallback()]},
        "stock again": {},
    }


main(method_variants, "step_time_booster_constrained_sft")
