"""What a process makes of the variables of another's modules. Here one module is imported twice, for the two."""

import importlib
import sys
from pathlib import Path

import pytest

from lightning_tune_dp._ranks.transport import module_globals
from lightning_tune_dp._ranks.transport.variable_pickles import Limit
from tests.searches import write_script

FORWARDING = """
class Config:
    def __init__(self): self.values = {"a": 1}
    def __getattr__(self, name): return self.values[name]
C = Config()
"""
CASES = {
    "an alias of a part": ("A = {'b': {'c': 1}}; B = A['b']", "B['c'] = 2", "B is A['b'] and B['c'] == 2"),
    "another preset": ("S = {'a': 1}; L = {'a': 2}; C = {'m': S}", "C['m'] = L", "[S['a'], C['m']['a']] == [1, 2]"),
    "a name for another preset": ("S = {'a': 1}; L = {'a': 2}; C = S", "C = L", "C is L and S == {'a': 1}"),
    "a sentinel": ("AUTO = object(); C = {'a': 1}", "C['a'] = AUTO", "C['a'] is AUTO"),
    "a bound method": ("L = []; put = L.append", "put(1)", "put(2) or L == [1, 2]"),
    "a lambda among entries": (
        "K = 1; C = {'f': lambda: K}",
        "C['a'] = 1",
        "C['a'] and C['f'].__globals__ is globals()",
    ),
    "a closure": ("def make(a): return lambda: a\nf = make(1)", "f = make(2)", "f() == 2"),
    "a class under another name": ("import enum; E = enum.Enum('Other', 'A B'); e = E.A", "e = E.B", "e is E.B"),
    "a nested class": ("class A:\n class B: c = 1", "A.B.c = 2; A.f = abs", "A.B.c == 2 and A.f is abs"),
    "a singleton": ("class A: _only = None", "A._only = A(); A._only.b = 2", "A._only.b == 2"),
    "a config that forwards names": (FORWARDING, "C.values['a'] = 2", "C.a == 2"),
    "a dict that does": ("class D(dict): __getattr__ = dict.__getitem__\nC = D(a=1)", "C['a'] = 2", "C.a == 2"),
    "a parser": (
        "import argparse; P = argparse.ArgumentParser()",
        "P.set_defaults(a=2)",
        "P.parse_args([]) == argparse.Namespace(a=2)",
    ),
    "an owner of something": ("class A:\n def __del__(self): pass\na = A(); a.b = 1", "a.b = 2", "a.b == 1"),
    "a large one": ("A, B = list(range(2000)), 1", "A[0] = B = 2", "(A[0], B) == (0, 2)"),
}


@pytest.fixture
def arrived(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())

    def arrived(source, change):
        write_script(source, "twice.py")
        exec(change, vars(importlib.import_module("twice")))
        _, (limit, modules) = module_globals.Variables(Limit(objects=1500)).beside({}, ["twice"])
        del sys.modules["twice"]
        module_globals.Variables(limit, {"twice": modules["twice"]}).settle()
        return vars(importlib.import_module("twice"))

    yield arrived
    module_globals.let_go()
    del sys.modules["twice"]


@pytest.mark.parametrize(("source", "change", "check"), CASES.values(), ids=CASES)
def test_a_change_arrives_and_breaks_nothing(arrived, source, change, check, caplog):
    assert eval(check, arrived(source, change))
    assert not caplog.records


def test_a_flag_does_not_arrive_without_its_table(arrived, caplog):
    variables = arrived("is_loaded, table = False, None", "is_loaded, table = True, list(range(2000))")
    assert (variables["is_loaded"], variables["table"]) == (False, None)
    assert "`twice.is_loaded` has another value on rank 0" in caplog.text
    assert "`twice.table`" in caplog.text


def test_the_end_of_a_call_takes_all_back(arrived):
    variables = arrived("A, B = 1, {'c': [1]}", "A = D = 2; B['c'].append(2)")
    assert [variables[name] for name in "ABD"] == [2, {"c": [1, 2]}, 2]
    module_globals.let_go()
    assert [variables.get(name) for name in "ABD"] == [1, {"c": [1]}, None]
