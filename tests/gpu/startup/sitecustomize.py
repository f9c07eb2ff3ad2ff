"""Python runs this in every process of a rung."""

import faulthandler
import os
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

stack = os.open(f"{os.environ['LADDER_STACKS']}/{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
# faulthandler answers even while C code holds the GIL. Processes that are not Python ignore SIGURG.
faulthandler.register(signal.SIGURG, stack)

if PathFinder.find_spec("mpi4py"):  # with it a plain Trainer starts MPI, which can hang. One rung finds that out.
    sys.modules["mpi4py"] = None

others = [each for each in sys.path if each != os.path.dirname(__file__)]
if hidden := PathFinder.find_spec("sitecustomize", others):  # that of the tests, or of simulated cards
    hidden.loader.exec_module(module_from_spec(hidden))
