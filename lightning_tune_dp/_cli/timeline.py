"""The `timeline` command: draw which trial held which card when.

Results are the only record, so a bar ends at its attempt's last report, and a card that no trial used has no row.
"""

import argparse
import re
import shlex
from pathlib import Path

from lightning_tune_dp._cli.search_log import Search, TrialStatus, read_search

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|latency"
    r"|(?<![a-z])(err|r?mse|rmsle|mae|s?mape|mase|nll|ppl|wer|cer|fid|kl|cost|time)(?![a-z])"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results_dir",
        metavar="RESULTS_DIR",
        type=Path,
        help="the search's experiment folder, or a storage folder that holds one search",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("timeline.png"),
        help="the picture to write; its suffix chooses the format, such as .png, .svg or .pdf (default: timeline.png)",
    )
    parser.add_argument(
        "--metric",
        help="colour each trial by its last value of this metric (default: val_loss, or else the first one reported)",
    )
    parser.add_argument(
        "--mode",
        choices=("min", "max"),
        help="whether lower or higher is better (default: an Optuna study's direction; otherwise min for names such "
        "as loss, and max for the rest)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Write the picture and return the exit status.

    Raises:
        ValueError: The input is bad, or matplotlib is missing. The message is complete and meant for the user.
    """
    search = read_search(arguments.results_dir.expanduser())
    _check_has_cards(search)
    metric = _choose_metric(search, arguments.metric)
    recorded = None if arguments.metric else next((trial.mode for trial in search.trials if trial.mode), None)
    mode = arguments.mode or recorded or _guess_mode(metric or "")
    try:
        from lightning_tune_dp._cli import chart
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("matplotlib", "numpy"):
            raise
        raise ValueError(
            'timeline draws with matplotlib, which is not installed. Run: pip install "lightning-tune-dp[timeline]"'
        ) from error

    output = arguments.output.expanduser()
    chart.save(chart.draw(search, metric, mode), output)
    print(f"Wrote {output}")
    return 0


def _check_has_cards(search: Search) -> None:
    if any(trial.attempts for trial in search.trials):
        return
    asked = f"Cannot draw the search in {str(search.folder)!r}"
    if any(trial.metrics for trial in search.trials):
        raise ValueError(
            f"{asked}: its results do not say which cards the trials held (no 'ranks/cards'). Report with "
            "lightning_tune_dp's callback, Trainer(callbacks=[TuneReportCallback()]), and run the search again."
        )
    failed = sum(trial.status is TrialStatus.FAILED for trial in search.trials)
    if failed and failed == len(search.trials):
        raise ValueError(f"{asked}: every trial failed before its first report. See error.txt in the trials' folders.")
    raise ValueError(
        f"{asked}: it holds no results yet. Trials report through TuneReportCallback, and a running search copies "
        "its results here only every few minutes. Try again later."
    )


def _choose_metric(search: Search, asked: str | None) -> str | None:
    names = search.user_metric_names
    if asked is None:
        return "val_loss" if "val_loss" in names else next(iter(names), None)
    if asked in search.metric_names:
        return asked
    problem = f"--metric {asked!r} is not a number that any trial reported."
    if not names:
        raise ValueError(f"{problem} They reported no metrics of their own. Leave --metric out.")
    example = shlex.quote(names[0]) if names[0].isprintable() else repr(names[0])
    raise ValueError(f"{problem} They reported {', '.join(map(repr, names))}. Try: --metric {example}")


def _guess_mode(metric: str) -> str:
    return "min" if _LOWER_IS_BETTER.search(metric.lower()) else "max"
