"""The lists in a user's rows: options, and accepted answers."""

import pytest

from hfplugins import UsageError
from hfplugins.data.fields import entries_of


@pytest.mark.parametrize("given", [["red", "", "blue"], ["red", "blue", " ", ""], "red|blue|", "| red || blue"])
def test_a_blank_entry_beside_others_is_passed_over(given):
    assert entries_of("answers", given) == ("red", "blue")


@pytest.mark.parametrize("given", [["", " "], "|"])
def test_a_list_of_blanks_alone_is_refused(given):
    with pytest.raises(UsageError, match="`answers` is empty"):
        entries_of("answers", given)
