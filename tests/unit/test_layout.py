"""The package's imports run one way, and its layers keep to their libraries."""

import ast
import graphlib
from pathlib import Path

import pytest

import lightning_tune_dp

PACKAGE = Path(lightning_tune_dp.__file__).parent
ORDERS = {
    (): ["_cli", "_scripts", "_optuna", "_lightning", "_tune", "_ranks"],
    ("_lightning",): [
        "comparing",
        "strategies",
        "resize",
        "callbacks",
        "resume",
        "step",
        "data",
        "effects",
        "internals",
    ],
    ("_ranks",): ["failures", "transport", "process", "internals"],
}
FOREIGN = {"_ranks": {"lightning", "pytorch_lightning"}, "_tune": {"lightning"}, "_lightning": {"ray"}}


def nodes_that_run(node):
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def imports_of(path, walk=ast.walk):
    for node in walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("parent", ORDERS, ids=str)
def test_imports_run_downwards(parent):
    order, depth = ORDERS[parent], len(parent) + 1
    for index, folder in enumerate(order):
        paths = list(PACKAGE.joinpath(*parent, folder).rglob("*.py"))
        assert paths
        for path in paths:
            ours = [name for name in imports_of(path) if name[:depth] == [PACKAGE.name, *parent] != name]
            assert not [name for name in ours if name[depth] in order[:index]], path


def test_the_imports_of_the_ranks_run_in_no_circle():
    """Those inside functions count too."""
    paths = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.glob("_ranks/**/*.py")}
    graph = {
        module: {tuple(part) for name in imports_of(path, nodes_that_run) for part in (name, name[:-1])} & paths.keys()
        for module, path in paths.items()
    }
    transport = (PACKAGE.name, "_ranks", "transport")
    assert (*transport, "optuna_trials") in graph[(*transport, "payload")]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("layer", FOREIGN)
def test_a_layer_keeps_to_its_libraries(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert not {name[0] for name in imports_of(path)} & FOREIGN[layer], path
