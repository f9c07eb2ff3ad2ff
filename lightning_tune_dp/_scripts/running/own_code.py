"""The modules of a script, and the words in their source."""

import ast
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_tune_dp._lightning.effects.factors import factors_in
from lightning_tune_dp._ranks.process.ownership import is_installed

_SET_BY_NAME = {"setattr", "delattr", "patch", "object"}
"""The last two are of `unittest.mock`."""


@dataclass
class Words:
    used: set[str] = field(default_factory=set)
    """The names of variables and attributes."""
    assigned: set[str] = field(default_factory=set)
    """The attributes that are set on anything but `self`."""
    texts: set[str] = field(default_factory=set)
    factors: set[str] = field(default_factory=set)
    """The names by which something is multiplied or divided, also through a variable."""
    strides: set[str] = field(default_factory=set)
    """The last name in each step of a slice or a range, as in `files[rank::world_size]`."""


def namespace_of(module: Any) -> dict[str, Any]:
    """Unlike `vars`, this does not wake a module that is loaded lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


class OwnCode:
    def __init__(self, script: str) -> None:
        self._script, self._earlier = script, set(sys.modules)
        folder = os.path.join(os.path.dirname(script), "")
        self._beside_it = [file for file in _own_files(self._earlier).values() if file.startswith(folder)]

    def new_modules(self) -> dict[str, str]:
        """The file of each that has been imported since this object was made."""
        return _own_files(sys.modules.keys() - self._earlier)

    def words(self) -> Words:
        words = Words()
        for each in map(_words_in, self.files()):
            words.used |= each.used
            words.assigned |= each.assigned
            words.texts |= each.texts
            words.factors |= each.factors
            words.strides |= each.strides
        return words

    def files(self) -> set[str]:
        return {self._script, *self._beside_it, *self.new_modules().values()}


def _own_files(names: Iterable[str]) -> dict[str, str]:
    files = {name: namespace_of(sys.modules.get(name)).get("__file__") for name in names}
    # torch has modules with a made-up relative file, such as "_ops.py".
    return {
        name: file for name, file in files.items() if type(file) is str and file[:1] == "/" and not is_installed(file)
    }


def forget(names: Iterable[str]) -> None:
    """With their submodules, so that the next import runs them anew."""
    packages = set(names)
    inside = tuple(f"{name}." for name in packages)
    for name in [name for name in list(sys.modules) if name in packages or name.startswith(inside)]:
        module, (parent, _, own) = sys.modules.pop(name), name.rpartition(".")
        if namespace_of(sys.modules.get(parent)).get(own) is module:  # a folder without `__init__.py` stays
            delattr(sys.modules[parent], own)


def parsed(file: str) -> ast.Module:
    """Empty for a compiled module."""
    with suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


@cache
def _words_in(file: str) -> Words:
    words, tree = Words(), parsed(file)
    imported = {node.asname or node.name.partition(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            words.used.add(node.attr)
            if not isinstance(node.ctx, ast.Load) and getattr(node.value, "id", "") != "self":
                words.assigned.add(node.attr)
        elif isinstance(node, ast.Name | ast.alias):
            words.used.add(node.id if isinstance(node, ast.Name) else node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.texts.add(node.value)
        elif isinstance(node, ast.Slice) and node.step:
            words.strides.add(_last_name_in(node.step))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("range"):
            words.strides.update(map(_last_name_in, node.args[2:]))
    if any(_sets_by_name(node, imported) for node in ast.walk(tree)):
        words.assigned |= {text.rpartition(".")[2] for text in words.texts}
    words.factors = factors_in(tree)
    return words


def _last_name_in(node: ast.expr) -> str:
    return ast.unparse(node).removesuffix("()").rpartition(".")[2]


def _sets_by_name(node: ast.AST, imported: set[str]) -> bool:
    """As in `setattr(nn.Linear, name, ...)`, but not `setattr(args, name, ...)`."""
    if not (isinstance(node, ast.Call) and node.args and ast.unparse(node.func).rpartition(".")[2] in _SET_BY_NAME):
        return False
    owner = node.args[0]
    return isinstance(owner, ast.Constant) or ast.unparse(owner).split(".")[0] in imported
