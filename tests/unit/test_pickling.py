import contextlib
import gc
import os
import random
import threading
import traceback
import weakref

import numpy as np
import optuna
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.transport import pickling
from tests.marks import needs_torchscript

CPU = pickling.Receiver(torch.device("cpu"))


def test_views_share_one_storage():
    base = torch.arange(100_000.0)
    data = pickling.dumps([base[:1], base[1:2], base.view(torch.int32)])
    first, second, integers = pickling.loads(data, CPU)
    assert len(data) < 1.1 * base.nbytes
    integers[:2] = 0
    assert (first.item(), second.item()) == (0, 0)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.empty(0, 3),
        torch.ones(3, 2, dtype=torch.bfloat16).T,
        torch.eye(3).to_sparse(),
        torch.ones(2, dtype=torch.uint16),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_kinds_of_tensor(tensor):
    copy = pickling.loads(pickling.dumps(tensor), CPU)
    assert type(copy) is type(tensor)
    torch.testing.assert_close(copy, tensor)


class HoldsALockError(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "error",
    [KeyError("name"), FileNotFoundError(2, "gone", "file"), HoldsALockError(), ImportError("no"), ValueError()],
)
def test_an_exception_crosses_with_its_type_and_says_where_it_came_from(error):
    rebuilt = errors.Failure.of(error, []).rebuild("rank 2", [])
    assert type(rebuilt) is type(error)
    assert str(rebuilt).startswith(str(error))
    assert "Raised on rank 2" in "".join(traceback.format_exception(rebuilt))


def travelled(value):
    return pickling.loads(pickling.dumps(value), CPU)


def test_what_is_bound_to_the_global_generators_stays_so():
    held = travelled(
        [random.random, np.random.permutation, torch.default_generator, os.environ, random.Random().random]
    )
    assert held[:2] == [random.random, np.random.permutation]
    assert held[2] is torch.default_generator
    assert held[3] is os.environ
    assert held[4] != random.random


SCRIPT = """
import functools, math, threading
SIZE, lock = 3, threading.Lock()
class Small: pass
DATA = bytes(2**23)
def unrelated(): return DATA
def locked(): return lock

@functools.lru_cache(maxsize=5)
def factorial(n): return n * factorial(n - 1) if n else 1

@functools.cache
def config(): return {}
config()["rate"] = 2

@functools.singledispatch
def kind(value): return "any"
kind.register(int, lambda value: "int")

class Lazy:
    @functools.cached_property
    def value(self): return config()["rate"], kind(1), kind(1.0), factorial(4), factorial.cache_info().maxsize

def look_up(name): return globals()[name].__name__, eval("math.sqrt(SIZE**2)"), Lazy().value
"""


def test_a_scripts_decorated_functions_and_the_names_that_it_computes():
    exec(SCRIPT, script := {"__name__": "__main__"})
    assert len(pickling.dumps(script["look_up"])) < 2**16
    look_up = travelled(script["look_up"])
    script.clear()
    assert look_up("Small") == ("Small", 3, (2, "int", "any", 24, 5))


def test_a_context_as_a_decorator_and_a_native_class_with_two_names():
    @contextlib.contextmanager
    def noting(seen, *, word):
        seen.append(word)
        yield

    @noting(seen := [], word="entered")
    @sdpa_kernel(SDPBackend.MATH)
    def look():
        return seen, torch.backends.cuda.flash_sdp_enabled(), SDPBackend

    assert travelled(look)() == (["entered"], False, SDPBackend)
    assert seen == []


def test_weak_references_point_at_the_copy_and_keep_what_nothing_else_brings():
    layer, apart = torch.nn.Linear(1, 1), torch.nn.Dropout(0.25)
    held = [weakref.proxy(layer), weakref.ref(layer), layer, weakref.proxy(apart), weakref.ref(torch.nn.ReLU())]
    proxy, reference, copy, alone, dead = travelled(travelled(held))
    copy.scale = 3
    gc.collect(0)
    assert (proxy.scale, reference(), alone.p, dead()) == (3, copy, 0.25, None)


def swish(x: torch.Tensor, slope: float = 2.0):
    return x * torch.sigmoid(slope * x)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_keeps_its_results_and_shares_its_weights():
    net, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval(), torch.rand(3, 2)
    sent = [net, torch.jit.script(net), torch.jit.trace(net, x), torch.jit.script(swish), torch.jit.trace(swish, x)]
    copy, *modules, function, traced = travelled(travelled(sent))
    for each in (copy[0].weight.data, copy[1].running_mean):
        each += 1
    for module in modules:
        assert list(map(id, module.parameters())) == list(map(id, copy.parameters()))
        torch.testing.assert_close(module(x), copy(x))
    torch.testing.assert_close([function(x), function(x, slope=3.0), traced(x)], [swish(x), swish(x, 3), swish(x)])


def test_a_trial_in_a_message_keeps_its_values_and_leaves_its_study_behind():
    rate = (trial := optuna.create_study().ask()).suggest_float("rate", 0, 1)
    assert (copy := travelled(trial)).suggest_float("rate", 0, 1) == rate
    assert not hasattr(copy, "study")


def test_what_is_compiled_arrives_with_its_options_and_what_is_not_stays_so():
    def adding_one(graph, inputs):
        return lambda *arguments: [output + 1 for output in graph(*arguments)]

    def twice(x):
        return 2 * x

    def breaks_the_graph(x):
        torch._dynamo.graph_break()

    one = torch.ones(1)
    (layer := torch.nn.Sequential(Doubling())).compile(backend=adding_one)
    assert travelled(torch.compile(twice, backend=adding_one))(one) == 3
    assert travelled(layer)(one) == layer(one) == 3

    def counting_symbols(graph, inputs):
        return lambda *arguments: [torch.tensor(len(inputs))]

    assert travelled(torch.compile(lambda x: 3 * x, backend=counting_symbols, dynamic=True))(torch.ones(5)) == 2
    with pytest.raises(torch._dynamo.exc.Unsupported):
        travelled(torch.compile(breaks_the_graph, backend="eager", fullgraph=True))(one)
    for recursive in (True, False):
        left_out = travelled(torch.compiler.disable(lambda: torch.compiler.is_compiling(), recursive=recursive))
        assert not torch.compile(lambda x, left_out=left_out: left_out(), backend="eager")(one)


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def test_functions_that_share_a_variable_still_do():
    count = 0

    def add():
        nonlocal count
        count += 1

    adding, reading = travelled((add, lambda: count))
    adding()
    assert (reading(), count) == (1, 0)


def test_a_tensor_that_was_sent_can_still_be_resized():
    copy = travelled(original := torch.zeros(1))
    assert (len(original.resize_(4)), len(copy.resize_(4))) == (4, 4)


def test_an_object_whose_new_needs_arguments():
    class Average(torch.nn.Module):
        def __new__(cls, model):
            return super().__new__(cls)

        def __init__(self, model):
            super().__init__()
            self.model = model

    class Table(dict):
        def __new__(cls, entries):
            return super().__new__(cls)

    average, table = travelled((sent := Average(torch.nn.Linear(2, 2)), Table({"size": 3})))
    assert torch.equal(average.model.weight, sent.model.weight)
    assert (type(table).__name__, table) == ("Table", {"size": 3})
