"""Every exported plugin is held to the contract."""

import pytest

from .harness.methods import CLASSES, OWN_CONTRACT, SPECIFICATIONS


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in OWN_CONTRACT])
def test_every_plugin_has_a_specification(name):
    assert name in SPECIFICATIONS, (
        f"{CLASSES[name].__name__} is not under contract. Add {name!r} to SPECIFICATIONS in harness/methods.py, "
        "with an active setting, a neutral setting and an oracle written in harness/oracles.py."
    )


def test_every_specification_has_a_plugin():
    assert SPECIFICATIONS.keys() <= CLASSES.keys()
