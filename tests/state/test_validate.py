"""The validator of saved values returns what is sound, and names what is not."""

import pytest

from seekloader import StateError
from seekloader.validate import read_as, read_choice, read_int, read_ints, read_list, reading


def test_sound_values_come_back():
    assert read_int("n", -1, -1) == -1
    assert read_ints("n", (1, 2), 1, 2, length=2) == [1, 2]
    assert read_ints("n", []) == []
    assert read_as("n", False, bool) is False
    assert read_choice("n", "b", ("a", "b")) == "b"


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (read_int, [True, 1.0, -1, 2**62 + 1, 10**5000, "1", None]),
        (read_ints, [[True], [1, -1], [2**63], [[1]], "12", {1: 1}, None]),
        (lambda name, value: read_list(name, value, 2), [[1], [1, 2, 3], "ab", {1: 1, 2: 2}]),
        (lambda name, value: read_as(name, value, bool), [0, "true", None]),
        (lambda name, value: read_choice(name, value, (0, "a")), [False, 0.0, "b", []]),
    ],
)
def test_an_unsound_value_is_named(read, values):
    for value in values:
        with pytest.raises(StateError, match="damaged: the turn is "):
            read("the turn", value)


def test_a_wrong_shape_is_damage_and_a_closer_name_is_kept():
    @reading("its lanes")
    def lanes(saved):
        return read_int("the lanes", saved["lanes"])

    for saved in (None, {}, []):
        with pytest.raises(StateError, match="damaged: its lanes cannot be read"):
            lanes(saved)
    with pytest.raises(StateError, match="damaged: the lanes is -1"):
        lanes({"lanes": -1})
