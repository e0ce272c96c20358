"""Step time of Booster and Constrained SFT, measured as in `step_time.py`."""

from hfplugins import BoosterCallback, ConstrainedSFTCallback
from hfplugins.lm.rows import Row

from .step_time import Variants, main


def later_methods(side: list[Row]) -> Variants:
    return {
        "stock": {},
        "Booster": {"callbacks": [BoosterCallback(side)]},
        "Constrained SFT": {"callbacks": [ConstrainedSFTCallback()]},
        "stock again": {},
    }


main(later_methods, "later_methods")
