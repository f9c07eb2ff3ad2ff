"""The entry point: picks a subcommand and turns its complaints into one line."""

import argparse
import sys
from collections.abc import Sequence

from lightning_tune_dp._cli import check, sweep, timeline


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning-tune-dp",
        description="Search on all your cards, and see what runs on which.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in (
        ("sweep", sweep, "search the arguments of a training script, with trials side by side"),
        ("check", check, "run short trials, and verify that each rank has its own card"),
        ("timeline", timeline, "draw which trial of a search held which card when"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        print(f"lightning-tune-dp: {error}", file=sys.stderr)
        return 2
