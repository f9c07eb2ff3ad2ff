"""Python asks a dict's key whether it is equal at each look-up of a name, however often that code has run."""

import copy
import pickle
import types
from functools import partial

import pytest

from lightning_tune_dp._lightning.effects import tripwires

SOURCE = """
table = [1]

def read_variable(owner):
    return table

def read_attribute(owner):
    return owner.table

def assign_attribute(owner):
    owner.table = [2]
"""


class Owner:
    def __init__(self):
        self.first, self.table, self.last = 0, [1], 0


@pytest.mark.parametrize("use", ["read_variable", "read_attribute", "assign_attribute"])
@pytest.mark.parametrize("kind", [Owner, types.ModuleType])
def test_each_use_is_heard_and_the_names_stay_as_they_were(use, kind):
    exec(SOURCE, vars(module := types.ModuleType("module")))
    owner, heard = module if kind is types.ModuleType else Owner(), []
    namespace = vars(module if use == "read_variable" else owner)
    names, function = list(namespace), getattr(module, use)
    for _ in range(1000):  # Python specializes code that has run often
        function(owner)
    with tripwires.laid(namespace, {"table": lambda: heard.append(tripwires.place_of_use())}):
        for _ in range(1100):
            heard.clear()
            tripwires.rearm(namespace)
            function(owner)
            assert len(set(heard)) == 1
    assert (list(namespace), set(map(type, namespace))) == (names, {str})


def test_wires_on_one_name_end_in_any_order_and_are_not_pickled():
    owner, heard = Owner(), []
    one, other = (tripwires.laid(vars(owner), {"table": lambda n=n: heard.append(n)}) for n in (1, 2))
    one.__enter__(), other.__enter__()
    for clone in (pickle.loads(pickle.dumps(owner)), copy.deepcopy(owner)):
        assert (set(map(type, vars(clone))), clone.table) == ({str}, [1])
    one.__exit__(None, None, None)
    heard.clear()
    assert (owner.table, heard) == ([1], [2])
    other.__exit__(None, None, None)
    assert set(map(type, vars(owner))) == {str}


def test_an_object_keeps_its_attributes_and_only_the_wired_ones_are_heard():
    class Holder:
        def __init__(self):
            self.first, self.wired, self.also, self.last = range(4)

    for _ in range(50):
        holder, heard = Holder(), []
        with tripwires.laid(vars(holder), dict.fromkeys(("also", "wired"), partial(heard.append, 1))):
            holder.last = 4
            assert not heard
            assert holder.wired == 1
            assert heard
        assert (holder.first, holder.wired, holder.also, holder.last) == (0, 1, 2, 4)
