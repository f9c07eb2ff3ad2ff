"""Replace this process with COMMAND, in an environment where it and its descendants find pretend GPUs."""

import argparse
import os
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

RIG = Path(__file__).resolve().parent
GIB = 1 << 30


def nvml_directory():
    """A directory with our libnvidia-ml in it. The name follows the source, so an edit forces a rebuild."""
    source = RIG / "nvml.c"
    cache = Path(tempfile.gettempdir()) / f"fake-gpus-{os.getuid()}-{zlib.crc32(source.read_bytes()):08x}"
    cache.mkdir(mode=0o700, exist_ok=True)
    if cache.lstat().st_uid != os.getuid():
        raise PermissionError(f"will not load a library from {cache}, which someone else owns")
    target = cache / "libnvidia-ml.so.1"
    if not target.is_file():
        # Build aside and rename: a concurrent run must never load half a file.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch) / target.name
            subprocess.check_call(["gcc", "-fPIC", "-shared", str(source), "-o", str(built)])
            os.replace(built, target)
    return cache


def taken_bytes(busy, cards, capacity_gb):
    """Turn "0:14,3:10" into the bytes that other users hold on every card."""
    taken = [0] * cards
    for entry in filter(None, busy.split(",")):
        card, _, amount = entry.partition(":")
        if int(card) not in range(cards) or not 0 <= float(amount) <= capacity_gb:
            raise ValueError(f"{entry} does not fit {cards} cards of {capacity_gb} GB")
        taken[int(card)] = int(float(amount) * GIB)
    return taken


def in_front(directory, variable):
    rest = os.environ.get(variable)
    return f"{directory}{os.pathsep}{rest}" if rest else str(directory)


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--gpus", type=int, required=True, help="how many cards the machine has")
    cli.add_argument("--memory-gb", type=float, default=16.0, help="capacity of a card (default: %(default)s)")
    cli.add_argument("--busy", default="", metavar="CARD:GB,...", help="memory that other users already hold")
    cli.add_argument("--log", type=Path, required=True, help="where the JSON lines go; emptied first")
    cli.add_argument("command", metavar="COMMAND", nargs="+")
    options = cli.parse_args()
    if options.gpus not in range(65):  # torch's mask parser stops at 64
        cli.error("--gpus takes 0 to 64")
    if options.memory_gb <= 0:
        cli.error("--memory-gb must be positive")
    try:
        taken = taken_bytes(options.busy, options.gpus, options.memory_gb)
    except ValueError as problem:
        cli.error(f"--busy: {problem}")

    try:
        environment = {
            **os.environ,
            "FAKE_GPUS_LOG": str(options.log.resolve()),
            "FAKE_GPUS_CAPACITY": str(int(options.memory_gb * GIB)),
            "FAKE_GPUS_TAKEN": "".join(f"{amount};" for amount in taken),
            "PYTHONPATH": in_front(RIG / "startup", "PYTHONPATH"),
            "LD_LIBRARY_PATH": in_front(nvml_directory(), "LD_LIBRARY_PATH"),
        }
        options.log.write_bytes(b"")
        shutil.rmtree(f"{options.log}.use", ignore_errors=True)
        os.execvpe(options.command[0], options.command, environment)
    except (OSError, subprocess.CalledProcessError) as problem:
        cli.exit(1, f"{cli.prog}: could not start {options.command[0]}: {problem}\n")


if __name__ == "__main__":
    main()
