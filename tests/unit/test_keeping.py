"""Whether the source shows a way from a list of samples to the step's result."""

import textwrap

import pytest

from lightning_tune_dp._lightning.step.rehearsal import keeping

STEP = """
def step(self, x, rows):
    ids = rows.tolist()
    weights = ones()
{}
    return self.net(x) * weights * self.factor() * scale
def factor(self):
    return self.settings.length
def report(self):
    return self.seen, self.total, counted
"""
KEPT = {
    "added to a list": "self.seen.extend(ids)",
    "by way of a local": "names = [self.names[each] for each in ids]\nself.seen += names",
    "in a loop": "for each in ids:\n    if each > 3:\n        self.seen.append(each)",
    "without gradients": "with no_grad():\n    self.seen.extend(ids)",
    "in a table": "self.total.loc[1, 'n'] += len(ids)",
    "logged and checked": "self.log('n', len(ids))\nassert ids\nif not ids:\n    raise ValueError(ids)",
    "by a helper": ("self.note(ids, weights)", "def note(self, ids, weights):\n    self.total += len(ids)"),
    "in a global": ("note(ids)", "def note(ids):\n    global counted\n    counted += len(ids)"),
    "through a helper's result": ("self.seen += self.decode(ids)", "def decode(self, ids):\n    return ids[::-1]"),
}
USED = {
    "by a local": "x = x[:, : max(ids)]",
    "by a branch": "if 3 in ids:\n    weights = 2",
    "by a loop": "for _ in range(max(ids)):\n    x = x + 1",
    "by an early return": "if 3 in ids:\n    return None",
    "by an error": "try:\n    assert 3 in ids\nexcept AssertionError:\n    weights = 2",
    "by a name given in passing": "self.seen.append(weights := max(ids))",
    "by an attribute": "self.settings.length = max(ids)",
    "by another way to an attribute": "config.length = max(ids)",
    "by an alias": "held = self.settings\nheld.update(length=max(ids))",
    "by `setattr`": "setattr(self, 'scale', max(ids))",
    "by an unknown function": "remember(ids)",
    "by an unknown method": "super().remember(ids)",
    "by a library that is given a local": "tools.drop_repeats(ids, weights)",
    "by a logged value": "self.seen.extend(ids)\nself.log('n', len(self.seen))",
    "by a helper's argument": ("drop(ids, weights)", "def drop(ids, weights):\n    weights[max(ids)] = 0"),
    "by a global": ("note(ids)", "def note(ids):\n    global scale\n    scale = max(ids)"),
    "by two helpers": (
        "self.note(ids)\nself.settle()",
        "def note(self, ids):\n    self.seen += ids\ndef settle(self):\n    self.settings.length = max(self.seen)",
    ),
}


LOGGED = {
    "straight": ("self.log('n', len(set(ids)))", True),
    "by a local set": ("seen = set()\nfor each in ids:\n    seen.add(each)\nself.log('n', len(seen))", True),
    "by a helper": (("self.note(len(ids))", "def note(self, value):\n    self.log('n', value)"), True),
    "beside another value": ("self.seen += ids\nself.log('n', weights)", False),
    "beside a local with a function's name": ("step = 1\nself.seen += [ids, step]\nself.log('n', step)", False),
}


def lines_of(folder, case, also_running=()):
    body, helpers = (case, "") if isinstance(case, str) else case
    (file := folder / "program.py").write_text(STEP.format(textwrap.indent(body, "    ")) + helpers)
    exec(compile(file.read_text(), str(file), "exec"), made := {})
    return (str(file), 3), keeping.lines_in([made["step"].__code__, *also_running])


def is_kept(*arguments):
    read, lines = lines_of(*arguments)
    return read in lines.only_keep


@pytest.mark.parametrize(("case", "expected"), LOGGED.values(), ids=LOGGED)
def test_logged(tmp_path, case, expected):
    read, lines = lines_of(tmp_path, case)
    assert (read not in lines.lead_to_no_log) == expected


@pytest.mark.parametrize("name", KEPT)
def test_kept(tmp_path, name):
    assert is_kept(tmp_path, KEPT[name])


@pytest.mark.parametrize("name", USED)
def test_used(tmp_path, name):
    assert not is_kept(tmp_path, USED[name])


@pytest.mark.parametrize(("read", "expected"), [("seen", False), ("other", True)])
def test_code_in_another_file_may_read_what_is_kept(tmp_path, read, expected):
    (file := tmp_path / "base.py").write_text(f"def loss(self, x):\n    return x * len(self.{read})")
    exec(compile(file.read_text(), str(file), "exec"), made := {})
    assert is_kept(tmp_path, KEPT["added to a list"], [made["loss"].__code__]) == expected


def test_code_without_a_source_may_read_anything(tmp_path):
    assert not is_kept(tmp_path, KEPT["added to a list"], [compile("pass", "/nowhere/cell.py", "exec")])
