"""The private names of other libraries that the package relies on. After an upgrade, look here first."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import lightning_tune_dp
from lightning_tune_dp._lightning.internals.lightning_internals import Inside, Seam

PACKAGE = Path(lightning_tune_dp.__file__).parent
HOMES = {
    "_lightning/internals/lightning_internals.py": {"lightning": ["pytorch"], "pytorch_lightning": [""]},
    "_ranks/internals/ray_internals.py": {"ray": ["_private", "experimental", "train/_internal"]},
    "_ranks/internals/torch_internals.py": {
        "torch": ["distributed", "nn", "optim", "utils/data", "_dynamo", "storage.py"]
    },
}
# The package does without the first two, which Lightning 2.4 lacks. The third is Python's own.
MAY_BE_ABSENT = {"_broadcast_sigterm_tensor", "_skip_next_val", "_current_frames"}


def private_names(path):
    """Attributes, imports and strings that start with an underscore, other than those that the file defines."""
    tree, found, own = ast.parse(path.read_text()), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (own if is_own and isinstance(node.ctx, ast.Store) else found).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif isinstance(node, (ast.FunctionDef, ast.alias)):
            found.add(node.name)
    return {name for name in found - own if re.fullmatch(r"_[A-Za-z]\w*", name)}


def source_of(library, parts):
    root = Path(inspect.getfile(__import__(library))).parent
    files = [
        file for part in parts for file in ([root / part] if part.endswith(".py") else (root / part).rglob("*.py"))
    ]
    return "".join(file.read_text() for file in files)


@pytest.mark.parametrize(("home", "library"), [(home, library) for home in HOMES for library in HOMES[home]])
def test_no_private_name_has_gone(home, library):
    source = source_of(library, HOMES[home][library]) + source_of("torchmetrics", ["metric.py"])
    names = private_names(PACKAGE / home) - MAY_BE_ABSENT
    assert names
    gone = sorted(name for name in names if name not in source)
    assert not gone, f"{library} no longer has {', '.join(gone)}, which {home} uses"


def test_every_method_that_we_wrap_is_on_its_object(pl):
    inside = Inside(pl.Trainer(logger=False))
    seams = [value for value in vars(inside).values() if isinstance(value, Seam)]
    seams += [seam for loop in inside.evaluation_loops for seam in inside.evaluation_seams(loop)]
    seams += [seam for loop in inside.data_loops for seam in inside.loader_seams(loop)]
    assert len(seams) > 20
    assert not [f"{type(seam.owner).__name__}.{seam.name}" for seam in seams if not hasattr(seam.owner, seam.name)]


def test_the_other_files_use_no_private_attribute_of_another_object():
    allowed = {"_getframe", "_current_frames", "_exit", "_reset_state"}  # Python's own, and accelerate's
    defined = {
        name
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"self\.(_\w+)(?::.*)? = |def (_\w+)", path.read_text())
        for name in name
    }
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / home for home in HOMES}:
        used = {
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute)
            and re.fullmatch(r"_[a-z]\w*", node.attr)
            and getattr(node.value, "id", "") != "self"
        }
        assert not used - allowed - defined, path
