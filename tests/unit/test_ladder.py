"""The ladder of `make test-gpu`, with stand-in rungs. Its clock moves only when a rung moves it."""

import ast
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.gpu.__main__ import RUNGS
from tests.loopback import ROOT
from tests.searches import is_running, wait_until, write_script

LADDER = """
    import os, sys, time, types
    from tests.gpu import ladder

    ladder.time = types.SimpleNamespace(monotonic=lambda: os.path.getsize("clock"), sleep=time.sleep)
    rungs = [ladder.Rung(name, 60, [sys.executable, "rungs.py", name], needs) for name, needs in {rungs}.items()]
    sys.exit(ladder.main(rungs, 100))
"""
STAND_INS = """
    import ctypes, os, subprocess, sys, time
    from pathlib import Path
    from tests.gpu.ladder import tell

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)

    def start(name, **options):
        subprocess.Popen([sys.executable, "rungs.py", name], **options)
        wait_for(f"{name}.pid")

    def arrive(name):
        Path(name).write_text(str(os.getpid()))
        os.rename(name, f"{name}.pid")

    def take(seconds):
        os.truncate("clock", os.path.getsize("clock") + seconds)

    def good():
        print("chatter")

    other = third = good

    def bad():
        sys.exit("the cause")

    def holding_the_gil():
        arrive("holding_the_gil")
        while True:
            ctypes.PyDLL(None).sleep(100)

    def orphan():
        os.setpgid(0, 0)
        arrive("orphan")
        wait_for("never")

    def careless():
        start("orphan")

    def stuck():
        start("holding_the_gil", start_new_session=True)
        subprocess.run([sys.executable, "rungs.py", "careless"])
        print("last words")
        take(61)
        wait_for("never")

    def telling():
        arrive("telling")
        tell("a finding")
        wait_for("seen")

    def long():
        take(95)
        tell("still here")
        wait_for("seen")

    def slow():
        take(50)

    def slower():
        take(45)
        wait_for("never")

    globals()[sys.argv[1]]()
"""


@contextmanager
def climbing(rungs, *arguments):
    Path("clock").touch()
    write_script(STAND_INS, "rungs.py")
    command = [sys.executable, write_script(LADDER.format(rungs=rungs)), *arguments]
    variables = os.environ | {"PYTHONUNBUFFERED": "", "TMPDIR": os.getcwd()}
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as ladder:
        try:
            yield ladder
        finally:
            ladder.terminate()


def climb(rungs, *arguments):
    """The exit status, the result of each rung in the table, and all output."""
    with climbing(rungs, *arguments) as ladder:
        output = ladder.communicate()[0]
    rows = [line.strip("| ").split(" | ")[:2] for line in output.splitlines() if line.startswith("| ")]
    return ladder.returncode, dict(rows[1:]), output


def read_until(text, ladder):
    lines = []
    while text not in lines:
        lines.append(line := ladder.stdout.readline())
        assert line, lines
    return lines


def assert_ended(*names):
    wait_until(lambda: not any(is_running(int(Path(f"{name}.pid").read_text())) for name in names))


def test_a_late_rung_shows_all_its_stacks_and_is_ended_with_its_children():
    status, results, output = climb({"stuck": (), "good": ()})
    assert (status, results) == (1, {"stuck": "late", "good": "passed"})
    for text in ("last words", " in stuck\n", " in holding_the_gil\n", " in orphan\n"):
        assert text in output
    assert_ended("holding_the_gil", "orphan")


def test_a_rung_that_passes_leaves_nothing_behind():
    status, results, output = climb({"careless": (), "good": ("careless",)})
    assert (status, results) == (0, {"careless": "passed", "good": "passed"})
    assert "chatter" not in output
    assert not list(Path().glob("ladder-*"))
    assert_ended("orphan")


def test_what_depends_on_a_failure_is_skipped():
    status, results, output = climb({"bad": (), "good": ("bad",), "other": ("good",), "third": ()})
    assert status == 1
    assert results == {
        "bad": "failed with exit status 1",
        "good": "skipped, since it needs bad",
        "other": "skipped, since it needs good",
        "third": "passed",
    }
    assert "the cause" in output
    assert [log.parent.name for log in sorted(Path().glob("ladder-*/*/log"))] == ["bad", "third"]


def test_lines_come_through_a_pipe_while_a_rung_runs():
    with climbing({"good": (), "telling": ()}) as ladder:
        assert "good: passed\n" in read_until("  a finding\n", ladder)
        Path("seen").touch()
        assert ladder.wait() == 0


def test_a_ladder_that_is_ended_shows_the_stack_and_ends_its_rung():
    with climbing({"telling": ()}) as ladder:
        read_until("  a finding\n", ladder)
        ladder.terminate()
        assert " in telling\n" in ladder.communicate()[0]
    assert ladder.returncode != 0
    assert not psutil.pid_exists(int(Path("telling.pid").read_text()))


def test_the_total_time_is_kept():
    status, results, _ = climb({"slow": (), "slower": (), "good": ()})
    assert (status, results) == (1, {"slow": "passed", "slower": "no time left to finish", "good": "no time left"})


def test_stretching_the_deadlines_and_the_total():
    with climbing({"long": (), "good": ()}, "--stretch", "2") as ladder:
        read_until("  still here\n", ladder)
        Path("seen").touch()
        assert ladder.wait() == 0


def test_choosing_rungs():
    rungs = {"bad": (), "good": ("bad",), "other": ("good",)}
    assert climb(rungs, "other")[:2] == (0, {"other": "passed"})
    assert climb(rungs, "other", "bad")[1]["other"] == "skipped, since it needs good"


@pytest.mark.parametrize(("arguments", "text"), [(["god"], "no rung is called god"), (["--stretch=0"], "positive")])
def test_wrong_arguments(arguments, text):
    status, results, output = climb({"good": ()}, *arguments)
    assert (status, results) == (2, {})
    assert text in output


def test_each_test_on_cards_is_on_a_rung_above_those_that_it_needs():
    chosen = {Path(rung.command[-1]).name.partition("[")[0] for rung in RUNGS}
    for path in (ROOT / "tests" / "gpu").glob("test_*.py"):
        names = [getattr(node, "name", "") for node in ast.parse(path.read_text()).body]
        assert path.name in chosen or {f"{path.name}::{name}" for name in names if name.startswith("test_")} <= chosen
    for at, rung in enumerate(RUNGS):
        assert set(rung.needs) <= {below.name for below in RUNGS[:at]}
