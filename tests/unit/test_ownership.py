"""Which code counts as the user's own."""

import importlib
import json
import sys
import traceback
import zipfile
from pathlib import Path

import pytest
import torch

from lightning_tune_dp._ranks.failures import traces
from lightning_tune_dp._ranks.process import ownership
from lightning_tune_dp._ranks.transport import own_modules
from tests.searches import run_python, write_script

LIBRARY = {
    "tiny_library/__init__.py": "SETTING = 1\nclass Model: pass\ndef fail(): raise ValueError",
    "tiny_module.py": "SETTING = 1",
    "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
    "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}
LIBRARY["tiny-1.dist-info/RECORD"] = "".join(f"{name},,\n" for name in LIBRARY)


def write(files, folder):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def by_hand(folder):
    write(LIBRARY, folder)


def with_pip(folder):
    with zipfile.ZipFile(name := "tiny-1-py3-none-any.whl", "w") as wheel:
        for path, text in LIBRARY.items():
            wheel.writestr(path, text)
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder, name)


@pytest.fixture
def imported(monkeypatch):
    names = []

    def imported(name, folder):
        monkeypatch.syspath_prepend(Path(folder).resolve())
        names.append(name)
        return importlib.import_module(name)

    yield imported
    for name in names:
        del sys.modules[name]


@pytest.mark.parametrize("install", [by_hand, pytest.param(with_pip, marks=pytest.mark.slow)])
def test_a_library_in_a_target_folder_is_installed_and_a_script_beside_it_is_not(install, imported):
    install("target")
    write_script("import tiny_library, tiny_module\nOWN = 1", "target/beside.py")
    library, module, beside = (imported(name, "target") for name in ("tiny_library", "tiny_module", "beside"))
    assert not any(map(ownership.is_users, (library, module, library.Model, library.fail)))
    assert ownership.is_users(beside)
    sent = {path.module for path, _ in own_modules.variables(["beside", "tiny_library"])}
    assert sent & {"beside", "tiny_library", "tiny_module"} == {"beside"}


def test_an_editable_install_is_the_users(imported):
    project = {
        "edited.py": "",
        "edited.egg-info/PKG-INFO": "Name: edited\nVersion: 1\n",
        "edited.egg-info/SOURCES.txt": "edited.py\n",
        "edited-1.dist-info/RECORD": "__editable__.edited-1.pth,,\n",
    }
    write(project, "project")
    assert ownership.is_users(imported("edited", "project"))


def test_the_name_of_a_folder_says_nothing(imported):
    write({"misnamed.py": ""}, "site-packages")
    assert ownership.is_users(imported("misnamed", "site-packages"))


def test_python_its_libraries_and_this_package_are_installed():
    libraries = [ownership.library_of(module.__file__) for module in (json, torch.nn, ownership)]
    assert libraries == [ownership.PYTHON, "torch", "lightning_tune_dp"]
    assert not any(map(ownership.is_users, (sys, int, json.loads, torch.nn.Linear)))
    assert ownership.is_users(write)


def test_a_trace_without_the_users_code_begins_at_a_library_of_models(imported):
    by_hand("target")
    files = (json.__file__, torch.__file__, imported("tiny_library", "target").__file__)
    trace = traces.of_stack([traceback.FrameSummary(file, 1, "function") for file in files])
    assert [file in trace for file in files] == [False, False, True]
