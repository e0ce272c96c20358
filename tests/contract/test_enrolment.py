"""Every exported plugin is held to the contract."""

import pytest

from .harness.methods import CLASSES, METHOD_SPECS, OWN_CONTRACT


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in OWN_CONTRACT])
def test_every_plugin_has_a_spec(name):
    assert name in METHOD_SPECS, (
        f"{CLASSES[name].__name__} is not under contract. Add {name!r} to METHOD_SPECS in harness/methods.py, "
        "with an active setting, a neutral setting and an oracle written in harness/oracles.py."
    )


def test_every_spec_has_a_plugin():
    assert METHOD_SPECS.keys() <= CLASSES.keys()
