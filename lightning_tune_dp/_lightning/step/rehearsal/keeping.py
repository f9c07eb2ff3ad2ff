"""Where a line's values go: to the step's result, to a log, or only into keeping, as by `self.seen += ids.tolist()`.

The source shows the ways. They go by names, and an attribute is the same whatever object it is on, so a doubtful line
counts as one that leads there.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from lightning_tune_dp._lightning.step.rehearsal import guards
from lightning_tune_dp._ranks.process import sources
from lightning_tune_dp._ranks.process.ownership import is_installed

_RETURNED, _LOGGED, _ANYTHING = "what a function has returned", "a logged value", "any object"
_OF_A_DATACLASS = ("<string>", "__init__")
_ADDING = ("append", "extend", "add", "update")
_Function = ast.FunctionDef | ast.Lambda
_ByName = defaultdict[str, list[tuple[str, _Function]]]
Line = tuple[str, int]


class _Statement(NamedTuple):
    """Names are `.attribute`, `shared`, `function:local`, and `function()` for what else a call of that changes."""

    lines: set[Line]
    reads: set[str]
    writes: set[str]


class Lines(NamedTuple):
    only_keep: set[Line]
    lead_to_no_log: set[Line]


def lines_in(running: Iterable[CodeType]) -> Lines:
    """`running` is the code that has read, or has led to the result. What it names is followed within its files."""
    places = {(code.co_filename, code.co_name, code.co_firstlineno) for code in running}
    return _lines_in(frozenset(each for each in places if not is_installed(each[0]) and each[:2] != _OF_A_DATACLASS))


@lru_cache(maxsize=64)
def _lines_in(running: frozenset[tuple[str, str, int]]) -> Lines:
    defined, ran = _ByName(list), _ByName(list)
    for file in {file for file, *_ in running}:
        if not (nodes := sources.nodes_in(file)):
            return Lines(set(), set())
        for node in (each for each in nodes if isinstance(each, _Function)):
            name, first = getattr(node, "name", "<lambda>"), [*getattr(node, "decorator_list", ()), node][0].lineno
            (ran if (file, name, first) in running else defined)[name].append((file, node))
    defined |= ran
    names, statements = list(ran), list[_Statement]()
    for name in names:
        for file, function in defined[name]:
            statements += _Reader(file, function, name, set(defined), name in ran).statements()
            names += {each.lstrip(".") for each in _names_in(function)}.intersection(defined).difference(names)
    lines = {line for each in statements for line in each.lines}
    return Lines(*(lines - _leading_to({_RETURNED, _ANYTHING, *more}, statements) for more in ((), (_LOGGED,))))


def _leading_to(needed: set[str], statements: list[_Statement]) -> set[Line]:
    lines: set[Line] = set()
    while found := [each for each in statements if each.writes & needed]:
        statements = [each for each in statements if not each.writes & needed]
        needed.update(*(each.reads for each in found))
        lines.update(*(each.lines for each in found))
    return lines


class _Reader:
    def __init__(self, file: str, function: _Function, name: str, helpers: set[str], has_run: bool) -> None:
        self._file, self._function, self._name, self._helpers = file, function, name, helpers
        self._returns = {name, f".{name}"} | ({_RETURNED} if has_run else set())
        nodes = list(ast.walk(function))[1:]
        bound = {each.arg for each in nodes if isinstance(each, ast.arg)} | guards.names_in(function, ast.Store)
        declared = (each.names for each in nodes if isinstance(each, ast.Global | ast.Nonlocal))
        self._locals = bound.difference(*declared, *(_names_in(each) for each in nodes if isinstance(each, _Function)))

    def statements(self) -> Iterator[_Statement]:
        body = self._function.body
        if isinstance(body, ast.expr):
            yield self._statement([body], self._returns)
        else:
            yield from self._among(body, [])

    def _among(self, body: list[ast.stmt], heads: list[ast.expr]) -> Iterator[_Statement]:
        """`heads` decide whether these run, and how often."""
        for node in body:
            match node:
                case ast.If():
                    yield from self._among(node.body + node.orelse, [*heads, node.test])
                case ast.For():
                    yield self._statement([*heads, node.iter], self._assigned(node.target))
                    yield from self._among(node.body + node.orelse, [*heads, node.iter])
                case ast.With():
                    yield self._statement([*heads, *(each.context_expr for each in node.items)], {_ANYTHING})
                    yield from self._among(node.body, heads)
                case ast.Expr() if guards.only_logs(node):  # its own values may be samples, but not kept ones
                    logged = self._statement([node], set())
                    yield _Statement(set(), {each for each in logged.reads if ":" not in each}, {_ANYTHING})
                    yield self._statement([*heads, node], {_LOGGED})
                case _:
                    yield self._statement([*heads, node], self._written_by(node))

    def _statement(self, nodes: Sequence[ast.expr | ast.stmt], writes: set[str]) -> _Statement:
        names = {name for node in nodes for name in _names_in(node)}
        effects = {f"{name.lstrip('.')}()" for name in names - self._locals if name.lstrip(".") in self._helpers}
        bound = (each.target for node in nodes for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        writes = writes.union(effects, *map(self._assigned, bound))
        stays_inside = all(":" in each for each in writes - self._returns)
        reads = set(map(self._scoped, names)) | (set() if stays_inside else {f"{self._name}()"})
        return _Statement({(self._file, line) for line in guards.lines_of(nodes)}, reads, writes)

    def _written_by(self, node: ast.stmt) -> set[str]:
        match node:
            case ast.Assign(targets):
                return {name for each in targets for name in self._assigned(each)}
            case ast.AugAssign(target):
                return self._changed(target)
            case ast.Expr(value):
                return self._changed_by(value)
            case ast.Return():
                return self._returns
        return set() if isinstance(node, ast.Assert | ast.Raise | ast.Global | ast.Nonlocal | ast.Pass) else {_ANYTHING}

    def _changed_by(self, value: ast.expr) -> set[str]:
        """Whose result is dropped. What a helper changes is told by its own statements."""
        match value:
            case ast.Tuple(values):
                return {name for each in values for name in self._changed_by(each)}
            case ast.Constant() | ast.Call(ast.Name("print")):
                return set()
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("self"), name)) if name in self._helpers:
                return set()
            case ast.Call(ast.Attribute(holder, name)) if name in _ADDING:
                return self._changed(holder)
            case ast.Call(ast.Attribute(holder) | (ast.Name() as holder)):
                if isinstance(value.func, ast.Attribute) or hasattr(builtins, ast.unparse(holder)):
                    objects = filter(_root_of, guards.arguments_of(value))
                    return self._changed(holder).union(*map(self._changed, objects))
        return {_ANYTHING}

    def _assigned(self, target: ast.expr) -> set[str]:
        if isinstance(target, ast.Tuple | ast.List):
            return {name for each in target.elts for name in self._assigned(each)}
        return {self._scoped(target.id)} if isinstance(target, ast.Name) else self._changed(target)

    def _changed(self, place: ast.expr) -> set[str]:
        """In place. A local name may stand for any object."""
        attributes = {each for each in _names_in(place) if each.startswith(".")}
        if (root := _root_of(place)) == "self":
            return attributes or {_ANYTHING}
        return attributes | {root} if root and root not in self._locals else {_ANYTHING, self._scoped(root)}

    def _scoped(self, name: str) -> str:
        return f"{self._name}:{name}" if name in self._locals else name


def _root_of(place: ast.expr) -> str:
    while isinstance(place, ast.Attribute | ast.Subscript | ast.Starred):
        place = place.value
    return place.id if isinstance(place, ast.Name) else ""


def _names_in(node: ast.AST) -> set[str]:
    attributes = {f".{each.attr}" for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return attributes | {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
