"""`route_hstu`, on stand-ins for the two modules of generative-recommenders that it changes."""

import sys
from types import ModuleType

import pytest

from mie_ops import compat

OURS, THEIRS = (compat.hstu_mha, compat.delta_hstu_mha), ("their hstu_mha", "their delta_hstu_mha")


@pytest.fixture
def modules(monkeypatch):
    compute, stu = (ModuleType(f"generative_recommenders.{path}") for path in ("ops.hstu_compute", "modules.stu"))
    compute.hstu_mha, stu.delta_hstu_mha = THEIRS
    for module in (compute, stu):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return compute, stu


def bound(modules):
    return modules[0].hstu_mha, modules[1].delta_hstu_mha


def test_it_lasts_until_undone(modules):
    first = compat.route_hstu()
    with compat.route_hstu():
        assert bound(modules) == OURS
    assert bound(modules) == OURS
    first.undo()
    assert bound(modules) == THEIRS
    with compat.route_hstu():
        first.undo()
        assert bound(modules) == OURS
    assert bound(modules) == THEIRS


def test_handles_may_be_undone_in_any_order(modules):
    for handle in [compat.route_hstu(), compat.route_hstu()]:
        handle.undo()
    assert bound(modules) == THEIRS


def test_a_release_that_lacks_one_name_is_left_as_it_is(modules):
    del modules[1].delta_hstu_mha
    with pytest.raises(AttributeError, match=r"modules\.stu.*delta_hstu_mha"):
        compat.route_hstu()
    assert modules[0].hstu_mha == THEIRS[0]
