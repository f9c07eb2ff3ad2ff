"""The `sweep` command: its options, checked before anything starts."""

import argparse
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_tune_dp._tune.request import Request

if TYPE_CHECKING:
    from lightning_tune_dp._scripts.sweep.command import Command

_USUAL_TRIALS = 20
_MOST_COMBINATIONS = 10_000
_OF_A_REQUEST = {
    "num_nodes": (int, "nodes that one trial spans"),
    "cpus_per_device": (float, "CPUs for each rank and its loader workers (default: 1)"),
    "accelerator_type": (str, "Ray's name for the kind of card, such as A100"),
    "gpu_fraction": (float, "the share of each of its cards that a trial holds"),
    "gpu_memory_gb": (float, "memory that each rank needs; trials go to the cards that have it"),
    "max_devices": (int, "the most devices that a trial may have, with the idle ones that it borrows"),
}
_EXAMPLE = """\
A range is uniform(a, b), loguniform(a, b), int(a, b) or choice(a, b, ...), in quotes:

  lightning-tune-dp sweep --metric val_loss --trials 16 --devices 2 --out runs \\
      train.py --lr 'loguniform(1e-4, 1e-1)' --layers 'choice(2, 4)'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.epilog, parser.formatter_class = _EXAMPLE, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--metric", default="val_loss", help="the logged value that scores a trial, as last logged (default: val_loss)")
    add("--mode", type=str.lower, choices=("min", "max"), default="min", help="which end is good (default: min)")
    add("--trials", type=int, help=f"how many in all (default: each combination of choices, or else {_USUAL_TRIALS})")
    add("--out", type=Path, default=Path("sweep"), help="the folder for the study and its trials (default: sweep)")
    add("--prune", action="store_true", help="stop a trial that is worse than the median at the same point")
    add("--seed", type=int, help="the seed of the values that are drawn")
    add("--timeout", type=float, metavar="SECONDS", help="start no trial after this time")
    add("--devices", type=_devices, metavar="N|auto", help="devices for each trial (default: auto, the search chooses)")
    add("--accelerator", type=str.lower, choices=("auto", "gpu", "cpu"), default="auto", help="the kind of device")
    for name, (kind, summary) in _OF_A_REQUEST.items():
        add(
            f"--{name.replace('_', '-')}",
            f"--{name}",
            type=kind,
            help=summary,
            metavar="N" if kind is not str else None,
        )
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, and its arguments")


def _devices(text: str) -> int | str:
    try:
        return "auto" if text.strip().lower() == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes a whole number or auto, but got {text!r}") from None


def run(arguments: argparse.Namespace) -> int:
    from lightning_tune_dp._scripts.sweep.search import Sweep

    if arguments.timeout is not None and not 0 < arguments.timeout < math.inf:
        raise ValueError(f"--timeout takes seconds, above 0, but got {arguments.timeout:g}. Try: --timeout 3600")
    command, request = _command_in(arguments), _request_in(arguments)
    sweep = Sweep(
        command,
        arguments.metric.strip(),
        arguments.mode,
        arguments.out.expanduser().resolve(),
        _trials_for(command, arguments),
        arguments.timeout,
        arguments.prune,
        arguments.seed,
    )
    return sweep.run(request)


def _command_in(arguments: argparse.Namespace) -> "Command":
    from lightning_tune_dp._scripts.sweep.command import Command, Script

    words = arguments.command if arguments.module is None else ["-m", *arguments.module, *arguments.command]
    while words and re.fullmatch(r"--|-u|(.*/)?python[\d.]*", words[0]):
        words = words[1:]
    if words in ([], ["-m"]):
        raise ValueError(f"`sweep` needs a script. {_EXAMPLE}")
    if words[0] == "-m":
        return Command(Script.of_module(words[1]), words[2:])
    return Command(Script.of_file(words[0]), words[1:])


def _request_in(arguments: argparse.Namespace) -> Request:
    given = {name: value for name in _OF_A_REQUEST if (value := getattr(arguments, name)) is not None}
    is_fixed = given.get("gpu_fraction", 1) < 1 or given.get("num_nodes", 1) > 1
    usual = 1 if is_fixed else "auto"
    try:
        return Request(usual if arguments.devices is None else arguments.devices, arguments.accelerator, **given)
    except ValueError as error:
        names = "|".join(["devices", *_OF_A_REQUEST, "accelerator"])
        as_flags = re.sub(rf"`({names})(=)?", lambda at: f"`--{at[1].replace('_', '-')}{at[2] or ''}", str(error))
        raise ValueError(as_flags) from None


def _trials_for(command: "Command", arguments: argparse.Namespace) -> int | None:
    from lightning_tune_dp._scripts.sweep.trials import combinations_of

    if arguments.trials is not None:
        if arguments.trials < 1:
            raise ValueError(f"--trials must be 1 or more, but got {arguments.trials}. Try: --trials {_USUAL_TRIALS}")
        return int(arguments.trials)
    if not command.space:
        raise ValueError(f"No argument of the script is a range, so there is nothing to search. {_EXAMPLE}")
    if (combinations := combinations_of(command)) is None:
        return _USUAL_TRIALS if arguments.timeout is None else None
    if combinations > _MOST_COMBINATIONS:
        raise ValueError(f"The choices have {combinations:,} combinations. Say with --trials how many to try.")
    return combinations
