"""The names by which some source multiplies or divides, also through a variable, as in `lr * self.world_size`."""

import ast
import re
from collections.abc import Iterator
from typing import Any

COUNTS_OF_RANKS = {"world_size", "get_world_size", "num_devices", "device_ids", "WORLD_SIZE"}
_OF_THE_HOST = r"(\b_?|n_?|num_?|nb_|max_|loader_|data_)(workers?|threads|cpus)\b|\bworkers_per|cpu_count"
_CHANGES_NO_SCORE = re.compile(f"{_OF_THE_HOST}|^(print|info|debug|warn|warning|log_hyperparams|sleep)$", re.IGNORECASE)


def factors_in(tree: ast.AST) -> set[str]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = _that_may_count(tree, {each for function in functions for each in _idle_assignments_in(function)})
    found = set[str]().union(
        *(_names_in(node) for node in filter(_is_a_product, nodes) if not _deals_out_workers(node))
    )
    sources = [pair for node in nodes if not isinstance(node, ast.Call) for pair in _labelled_parts(node)]
    sources += _through_functions(nodes)
    while more := {name for label, part in sources if label & found for name in _names_in(part)} - found:
        found |= more
    return found


def _that_may_count(tree: ast.AST, idle: set[ast.AST]) -> list[ast.AST]:
    """A product stands for its parts."""
    nodes = [tree]
    for node in nodes:
        if not (_is_a_product(node) or isinstance(node, ast.Assert) or node in idle):
            nodes += [part for label, part in _labelled_parts(node) if not any(map(_CHANGES_NO_SCORE.search, label))]
    return nodes


def _idle_assignments_in(function: ast.FunctionDef) -> set[ast.AST]:
    """Those of some arithmetic to a local variable that is only printed, or the like."""
    nodes, everything = _that_may_count(function, set()), list(ast.walk(function))
    nodes += [part for node in filter(_is_a_product, nodes) for part in ast.walk(node)]
    needed = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    needed.update(name for node in everything if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names)
    sums = (node for node in everything if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp))
    idle = (node for node in sums if all(isinstance(to, ast.Name) and to.id not in needed for to in node.targets))
    return set(() if "locals" in needed else idle)


def _is_a_product(node: ast.AST) -> bool:
    """Of numbers, as against a path with the rank in its name, or a list with room for each rank."""
    if isinstance(node, ast.BinOp) and (_is_a_text_or_a_list(node.left) or _is_a_text_or_a_list(node.right)):
        return False
    return isinstance(getattr(node, "op", None), ast.Mult | ast.Div | ast.FloorDiv)


def _is_a_text_or_a_list(node: ast.expr) -> bool:
    is_a_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_a_text or isinstance(node, ast.JoinedStr | ast.List) or ast.unparse(getattr(node, "func", node)) == "str"


def _deals_out_workers(node: Any) -> bool:
    """As `cpu_count() // world_size` does. In `lr * num_workers`, a worker is what Horovod and Ray call a rank."""
    dealt = node.left if isinstance(node, ast.BinOp) else node.target
    return not isinstance(node.op, ast.Mult) and any(map(_CHANGES_NO_SCORE.search, _names_in(dealt)))


def _through_functions(nodes: list[ast.AST]) -> Iterator[tuple[set[str], ast.AST]]:
    """What a function returns goes by its name, and what it is given by those of its parameters."""
    parameters: dict[str, list[str]] = {}
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        parameters[function.name] = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
        returns = (node for node in ast.walk(function) if isinstance(node, ast.Return))
        yield from (({function.name}, each) for each in returns)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        names = parameters.get(getattr(call.func, "attr", None) or getattr(call.func, "id", ""), [])
        yield from (({name}, each) for name, each in zip(names, call.args, strict=False))


def _labelled_parts(node: ast.AST) -> list[tuple[set[str], ast.AST]]:
    """Each with the names that say what it is for: what it is assigned to, its keyword or key, or its function."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [(set[str]().union(*map(_names_in, targets)), node.value)]
    if isinstance(node, ast.keyword):
        return [({node.arg or ""}, node.value)]
    if isinstance(node, ast.Dict):
        return [(_names_in(key or value), value) for key, value in zip(node.keys, node.values, strict=True)]
    label = _names_in(node.func) if isinstance(node, ast.Call) else set()
    if isinstance(node, ast.Call) and "add_argument" in label:
        label = label.union(*map(_names_in, node.args))
    return [(label, each) for each in ast.iter_child_nodes(node)]


def _is_a_stride(node: ast.AST) -> bool:
    return isinstance(node, ast.Slice) and node.step is not None


def _names_in(tree: ast.AST) -> set[str]:
    """Of `args.gpus`, only the last. None of `items[rank::ranks]` but the first, nor of a flag that is passed on."""
    left_out: set[ast.AST] = set()
    for node in ast.walk(tree):
        given = [*node.args, *(each.value for each in node.keywords)] if isinstance(node, ast.Call) else []
        whole = [each for each in given if isinstance(each, ast.Compare)] + [node] * _is_a_stride(node)
        left_out.update(*map(ast.walk, whole), [node.value] if isinstance(node, ast.Attribute) else ())
    nodes = (node for node in ast.walk(tree) if node not in left_out)
    names = (getattr(node, field, None) for node in nodes for field in ("attr", "id", "value"))
    return {each for each in names if isinstance(each, str)}
