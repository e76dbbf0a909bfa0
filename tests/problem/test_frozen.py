"""Our quick dataclasses, beside the standard ones."""

import dataclasses

import pytest

from faltung.problem import frozen


def family(decorator, childs_decorator):
    @decorator(frozen=True)
    class Parent:
        size: int
        name: str = "plain"

    @childs_decorator(frozen=True, kw_only=True)
    class Child(Parent):
        depth: int

    return Parent, Child


@pytest.mark.parametrize("childs", [frozen.dataclass, dataclasses.dataclass])
def test_they_behave_as_the_standard_ones(childs):
    parent, child = family(frozen.dataclass, childs)
    value = child(1, depth=2)
    assert repr(value) == repr(family(*[dataclasses.dataclass] * 2)[1](1, depth=2))
    assert len({value, child(1, "plain", depth=2), child(1, depth=3), parent(1)}) == 3
    assert dataclasses.replace(value, name="other") == child(size=1, name="other", depth=2)
    with pytest.raises(TypeError, match=r"Child\.__init__\(\) takes from 2 to 3 positional"):
        child(1, "plain", 2)
    for each in (value, parent(1)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.size = 2
