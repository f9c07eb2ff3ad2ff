"""What a process makes of the variables of another's modules. Here one module is imported twice, for the two."""

import importlib
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lightning_tune_dp._ranks.transport import module_globals, own_modules, payload
from tests.searches import write_script
from tests.sending import deliver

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
    "a new lambda": ("N = 0", "C = [lambda *, by=2: N + by]; N = 1", "C[0].__globals__ is globals() and C[0]() == 3"),
    "a function that calls itself": (
        "def make():\n def f(n): return n and f(n - 1) + 1\n return f",
        "f = make()",
        "f(2) == 2",
    ),
    "a closure": ("def make(a): return lambda: a\nf = make(1)", "f = make(2)", "f() == 2"),
    "a class under another name": ("import enum; E = enum.Enum('Other', 'A B'); e = E.A", "e = E.B", "e is E.B"),
    "a nested class": ("class A:\n class B: c = 1", "A.B.c = 2; A.f = abs", "A.B.c == 2 and A.f is abs"),
    "a singleton": ("class A: _only = None", "A._only = A(); A._only.b = 2", "A._only.b == 2"),
    "a cached singleton": (
        "import functools\n@functools.lru_cache\ndef get(): return {'a': 1}",
        "get()['a'] = 2",
        "get() == {'a': 2}",
    ),
    "one with a default argument": (
        "import functools\n@functools.lru_cache\ndef get(path='a'): return {path: 1}",
        "get()['a'] = 2",
        "get() == {'a': 2} and get('b') == {'b': 1}",
    ),
    "one that has been given an argument": (
        "import functools\nRUNS = []\n@functools.lru_cache\ndef get(path='a'): RUNS.append(path); return {path: 1}",
        "get('b')",
        "RUNS == ['b'] and get() == {'a': 1}",
    ),
    "a replaced static method": (
        "class A:\n @staticmethod\n def f(): return 1\ndef g(): return 2",
        "A.f = staticmethod(g)",
        "A().f() == 2",
    ),
    "a replaced property": (
        "class A:\n @property\n def f(self): return 1\n @property\n def g(self): return 3",
        "A.f = property(lambda self: 2)",
        "(A().f, A().g) == (2, 3)",
    ),
    "a function that is cached to run once": (
        "import functools\nRUNS = 0\n@functools.cache\ndef once(): globals()['RUNS'] += 1",
        "once(); RUNS = 0",
        "once() or RUNS == 1",
    ),
    "beside a function's handle": ("import threading\nA = 1\ndef f(): pass", "A, f.a = 2, threading.Lock()", "A == 2"),
    "an attribute of a function": ("def f(): return f.a\nf.a = 1", "f.a = 2", "f() == 2"),
    "a config that forwards names": (FORWARDING, "C.values['a'] = 2", "C.a == 2"),
    "a dict that does": ("class D(dict): __getattr__ = dict.__getitem__\nC = D(a=1)", "C['a'] = 2", "C.a == 2"),
    "a parser": (
        "import argparse; P = argparse.ArgumentParser()",
        "P.set_defaults(a=2)",
        "P.parse_args([]) == argparse.Namespace(a=2)",
    ),
    "an owner of something": ("class A:\n def __del__(self): pass\na = A(); a.b = 1", "a.b = 2", "a.b == 1"),
    "a long list": ("A = list(range(20_000)); B = [A]", "A[0] = 2", "A[0] == 2 and B[0] is A"),
    "a large array": ("A = np.zeros(2**20); B = {'a': A}", "A[-1] = 2", "A[-1] == 2 and B['a'] is A"),
    "a large tensor": ("A = torch.zeros(2**21); B = A[-2:]", "A[-1] = 2", "B.add_(1)[-1] == A[-1] == 3"),
    "another dtype": ("A = torch.zeros(3)", "A = A.int()", "A.dtype == torch.int32"),
    "a frozen layer": ("A = torch.nn.LayerNorm(3)", "A.requires_grad_(False)", "not A.weight.requires_grad"),
    "an attribute of a tensor": ("A = torch.zeros(3)", "A.unit = 'm'", "A.unit == 'm'"),
    "a sparse tensor": ("A = torch.eye(3).to_sparse()", "A.mul_(2)", "A.sum() == 6"),
    "an array of objects": ("A = np.array([[], None], object)", "A[0].append(2)", "A[0] == [2]"),
    "an equal copy of a tensor": ("A = B = torch.zeros(3)", "B = A.clone()", "A is not B"),
    "two arrays that became one": ("A = [np.zeros(3), np.zeros(3)]", "A[1] = A[0]", "A[0] is A[1]"),
    "an array that has stayed": (
        "C = {'a': np.zeros(3)}\ndef f(a=C['a']): return a",
        "C['b'] = 1",
        "C['b'] and C['a'] is f()",
    ),
    "other rows of a file": (
        "np.arange(2**15).tofile('table'); A = np.memmap('table', int, 'r'); B = A[:-1]",
        "B = A[1:]",
        "B[0] == 1",
    ),
    "a chosen module": (
        "import json as F",
        "import pickle as F",
        "F is __import__('pickle') and F.__name__ == 'pickle'",
    ),
    "one in a config": ("import json; C = [json]", "import csv; C[0] = csv", "C[0].QUOTE_ALL and json.dumps(1) == '1'"),
    "a private name": ("__C = {'a': 1}", "__C['a'] = 2", "__C['a'] == 2"),
    "what a compiler has left": (
        "A = 1",
        "A = 2; __compiled_fn_1 = 3",
        "A == 2 and '__compiled_fn_1' not in globals()",
    ),
    "a new sentinel": ("", "AUTO = object()", "type(AUTO) is object"),
}
LARGE = {
    "array": ("A = np.zeros(2**18)", "A[-1] = 2", "A[-1]"),
    "tensor": ("A = torch.zeros(2**19)", "A.data[-1] = 2", "A[-1]"),
    "frame": ("import pandas; A = pandas.DataFrame({'a': np.zeros(2**18)})", "A.iloc[-1, 0] = 2", "A.iloc[-1, 0]"),
    "list": ("A = [0.0] * 2**18", "A[-1] = 2", "A[-1]"),
    "dict": ("A = {f'{number:50}': 0 for number in range(2**15)}", "A[max(A)] = 2", "A[max(A)]"),
    "layer": ("A = torch.nn.LayerNorm(2**19)", "A.bias.data[-1] = 2", "A.bias[-1]"),
}


@pytest.fixture(params=["imported before the call", "imported in the call"])
def arrived(request, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(own_modules, "of_the_program", lambda used: ["twice"])
    module_globals._warn_once.cache_clear()

    def arrived(source, change):
        write_script(f"import numpy as np, torch\n{source}", "twice.py")
        exec(change, vars(importlib.import_module("twice")))
        with closing(payload.Payload({"variables": module_globals.Variables()}, same_machine=True)) as sent:
            del sys.modules["twice"]
            if request.param == "imported before the call":
                arrived.imported = dict(vars(importlib.import_module("twice")))
            (contents,), (arrived.size,) = deliver(sent, ["another machine"])
        contents["variables"].settle(whole_or_not=True)
        return vars(importlib.import_module("twice"))

    yield arrived
    module_globals.let_go()
    del sys.modules["twice"]


@pytest.mark.parametrize(("source", "change", "check"), CASES.values(), ids=CASES)
def test_a_change_arrives_and_breaks_nothing(arrived, source, change, check, caplog):
    assert eval(check, arrived(source, change))
    assert not caplog.records


@pytest.mark.parametrize(("source", "change", "entry"), LARGE.values(), ids=LARGE)
def test_a_large_change_arrives_and_is_taken_back(arrived, source, change, entry):
    variables = arrived(source, change)
    assert eval(entry, variables) == 2
    module_globals.let_go()
    assert eval(entry, variables) == 0


@pytest.mark.parametrize("arrived", ["imported before the call"], indirect=True)
class TestWhatIsEqualIsNotSent:
    @pytest.mark.parametrize("source", [source for source, _, _ in LARGE.values()], ids=LARGE)
    def test_a_variable(self, arrived, source):
        assert arrived(source, "")["A"] is arrived.imported["A"]
        assert arrived.size < 10_000

    def test_an_array_beside_a_change(self, arrived):
        assert arrived("C = {'table': np.zeros(2**18), 'rate': 1}", "C['rate'] = 2")["C"]["rate"] == 2
        assert arrived.size < 10_000

    def test_but_an_equal_copy_is(self, arrived):
        variables = arrived("A = B = np.zeros(3)", "B = A.copy()")
        assert variables["B"] is not variables["A"] is arrived.imported["A"]

    def test_but_a_file_that_has_been_replaced_is(self, arrived):
        np.zeros(2**15).tofile("table")
        np.ones(2**15).tofile("new")
        sys.old_table = np.memmap("table", float, "r")
        change = "sys.old_table = A; import os; os.replace('new', 'table'); A = np.memmap('table', float, 'r')"
        assert arrived("import sys; A = vars(sys).pop('old_table')", change)["A"][0] == 1

    def test_a_mapped_file_is_not_even_read(self, arrived):
        with open("huge", "wb") as file:
            file.truncate(2**40)
        assert arrived("A = np.memmap('huge', mode='r'); B = A[5:]", "")["B"] is arrived.imported["B"]


def test_a_flag_arrives_with_its_table(arrived):
    variables = arrived("is_loaded, table = False, None", "is_loaded, table = True, list(range(20_000))")
    assert (variables["is_loaded"], len(variables["table"])) == (True, 20_000)


def test_a_flag_does_not_arrive_without_its_table(arrived, caplog):
    variables = arrived("is_loaded, table = False, None", "is_loaded, table = True, (row for row in [1])")
    assert (variables["is_loaded"], variables["table"]) == (False, None)
    assert "`twice.is_loaded` has a different value on rank 0" in caplog.text
    assert "`twice.table`" in caplog.text


def test_the_end_of_a_call_takes_all_back(arrived):
    variables = arrived("A, B = 1, {'c': [1]}", "A = D = 2; B['c'].append(2)")
    assert [variables[name] for name in "ABD"] == [2, {"c": [1, 2]}, 2]
    module_globals.let_go()
    assert [variables.get(name) for name in "ABD"] == [1, {"c": [1]}, None]
