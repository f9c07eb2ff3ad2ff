"""Acting on an import that comes later."""

import importlib
import sys
import zipfile
import zipimport

import pytest

from lightning_tune_dp._ranks.process import importing


@pytest.fixture
def zipped(tmp_path, monkeypatch):
    """Two modules that share their loader."""
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("zipped_outer.py", "import zipped_inner\nIS_DONE = True")
        archive.writestr("zipped_inner.py", "")
    monkeypatch.syspath_prepend(tmp_path / "code.zip")
    monkeypatch.setattr(importing, "_lasting", {})
    yield
    importing.stop_waiting()
    del sys.modules["zipped_outer"], sys.modules["zipped_inner"]


@pytest.mark.usefixtures("zipped")
def test_a_lasting_action_comes_at_once_and_each_time_and_the_others_after_the_outermost_import():
    seen = []

    def note(kind):
        seen.append((kind, hasattr(sys.modules["zipped_outer"], "IS_DONE")))

    importing.whenever_imported("zipped_inner", lambda _: note("lasting"))
    for name in ("outer", "inner"):
        importing.once_imported(f"zipped_{name}", lambda name=name: note(name))
    inner = importlib.import_module("zipped_outer").zipped_inner
    importing.stop_waiting()
    importlib.reload(inner)
    assert seen == [("lasting", False), ("inner", True), ("outer", True), ("lasting", True)]
    assert type(inner.__loader__) is type(inner.__spec__.loader) is zipimport.zipimporter
