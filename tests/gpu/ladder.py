"""Runs commands in turn, each with a deadline, so that one that hangs costs only its own findings."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MARK = "ladder> "
_STARTUP = Path(__file__).with_name("startup")
_SECONDS_FOR_STACKS = 3
_SECONDS_TO_END = 10
"""Kept back from the total, for the stacks and the end of the last rung."""
_LAST_LINES = 25
_FRAMES = 25


class Rung(NamedTuple):
    name: str
    seconds: float
    command: list[str]
    needs: tuple[str, ...] = ()


def tell(text):
    """For a rung: the ladder shows this at once. Its other output is shown only if it does not pass."""
    print("\n" + "".join(f"{MARK}{line}\n" for line in text.splitlines()), end="", flush=True)


def main(rungs, seconds):
    """Returns the exit status."""
    names = [rung.name for rung in rungs]
    parser = argparse.ArgumentParser(description=f"Runs the rungs in turn, for {seconds} seconds at most.")
    parser.add_argument("rungs", nargs="*", metavar="RUNG", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--stretch", type=float, default=1, help="a factor for each deadline and for the total")
    options = parser.parse_args()
    if unknown := [name for name in options.rungs if name not in names]:
        parser.error(f"no rung is called {', '.join(unknown)}. Choose from {', '.join(names)}.")
    if not 0 < options.stretch < float("inf"):
        parser.error(f"--stretch must be a positive number, but got {options.stretch}.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # a rung has its own session, so these would miss it
        signal.signal(number, signal.default_int_handler)

    end = time.monotonic() + options.stretch * seconds - _SECONDS_TO_END
    logs, results, broken = Path(tempfile.mkdtemp(prefix="ladder-")), {}, set()
    _show(f"Logs are in {logs}, and stay there unless all rungs pass.")
    for rung in rungs:
        causes = [name for name in rung.needs if name in broken]
        if options.rungs and rung.name not in options.rungs:
            broken |= {rung.name} if causes else set()
            continue
        began, deadline = time.monotonic(), options.stretch * rung.seconds
        if (left := end - began) <= 0:
            result = "no time left"
        elif causes:
            result = f"skipped, since it needs {' and '.join(causes)}"
        else:
            _show(f"{rung.name}: started, with {min(deadline, left):.0f} s")
            result = _climb(rung, min(deadline, left), logs / rung.name)
            if result == "late" and left < deadline:
                result = "no time left to finish"
        results[rung.name] = result, time.monotonic() - began
        if result != "passed":
            broken.add(rung.name)
        _show(f"{rung.name}: {result}")

    _show("\n| Rung | Result | Seconds |\n|---|---|---|")
    for name, (result, taken) in results.items():
        _show(f"| {name} | {result} | {taken:.0f} |")
    if not broken:
        shutil.rmtree(logs)
    return 1 if broken else 0


def _climb(rung, seconds, folder):
    folder.mkdir()
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"LADDER_STACKS": str(folder), "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    log, end = folder / "log", time.monotonic() + seconds
    # A file, since a full pipe would block the rung, and a process that stays behind would hold one open.
    with log.open("ab") as output, log.open("rb") as written:
        process = subprocess.Popen(
            rung.command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            while process.poll() is None and time.monotonic() < end:
                time.sleep(0.05)
                _relay(written)
        finally:
            _relay(written)
            status, members = process.poll(), _processes_of(process)
            stacks = _stacks_of(members, folder) if status is None else []
            _send(signal.SIGKILL, members + _processes_of(process))
            with suppress(subprocess.TimeoutExpired):  # a process inside the card's driver may never end
                process.wait(2)
            if status != 0:
                lines = [each for each in log.read_text(errors="replace").splitlines() if each.strip()]
                lines = [each for each in lines if not each.startswith(MARK)][-_LAST_LINES:]
                _show("\n".join(["  Its last output:", *(f"    {each[:300]}" for each in lines), *stacks]))
    return "late" if status is None else f"failed with exit status {status}" if status else "passed"


def _relay(log):
    for line in log.readlines():
        if not line.endswith(b"\n"):
            log.seek(-len(line), os.SEEK_CUR)
        elif (text := line.decode(errors="replace")).startswith(MARK):
            _show(f"  {text.removeprefix(MARK).rstrip()}")


def _processes_of(leader):
    """Ray's workers leave the process group. Orphans are still in the session, and those that left it have parents."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader.pid:
                found |= {process, *process.children(recursive=True)}
    return sorted(found, key=lambda process: process.pid)


def _stacks_of(processes, folder):
    """Each Python process writes its own: see `startup/sitecustomize.py`."""
    titles = {}
    for process in processes:
        with suppress(psutil.Error):
            if (file := folder / f"{process.pid}.stack").exists() and process.status() != psutil.STATUS_ZOMBIE:
                titles[file] = f"  Process {process.pid} ({process.status()}): {' '.join(process.cmdline())[:150]}"
    for number in (signal.SIGURG, signal.SIGCONT):
        _send(number, processes)
    end, before, texts = time.monotonic() + _SECONDS_FOR_STACKS, None, []
    while (texts != before or not all(texts)) and time.monotonic() < end:
        time.sleep(0.1)
        before, texts = texts, [file.read_text() for file in titles]
    lines = []
    for title, text in zip(titles.values(), texts, strict=True):
        lines += [title, *(f"    {each}" for each in _shortened(text) or ["It did not answer."])]
    return lines


def _shortened(stacks):
    """Ray's own services are many and rarely the cause, so they get one frame of their main thread, which is last."""
    threads = [each.splitlines() for each in re.sub(r'"\S*/site-packages/', '"', stacks).split("\n\n") if each]
    if threads and re.search(r'"ray/(?!_private/workers/)', threads[-1][-1]):
        return threads[-1][1:2]
    return [line for thread in threads for line in thread[: 1 + _FRAMES]]


def _send(number, processes):
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _show(text):
    print(text, flush=True)
