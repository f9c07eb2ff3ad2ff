"""The timeline command, on folders laid out as Ray Tune writes them."""

import argparse
import itertools
import json
import math
import random
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from lightning_tune_dp._cli import chart, timeline
from lightning_tune_dp._cli.lanes import busy_share, lay_out
from lightning_tune_dp._cli.search_log import Card, TrialStatus, read_search

# A missing glyph and a collapsed layout are only warnings in matplotlib.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

EPOCH = 1_700_000_000


def result(start=0, end=10, cards="n/gpu0", *, fraction=1.0, iteration=1, done=False, **metrics):
    return {
        "ranks/world_size": cards.count(",") + 1,
        "ranks/cards": cards,
        "ranks/gpu_fraction": fraction,
        "ranks/started_at": EPOCH + start,
        "ranks/reported_at": EPOCH + end,
        "config": {"lr": 0.1},
        "done": done,
        "training_iteration": iteration,
        **metrics,
    }


class Experiment:
    def __init__(self, folder):
        self.folder = folder
        self.saved = []
        folder.mkdir(parents=True)

    def add(self, *results, status="TERMINATED", name=None, error=False, saved_done=True):
        trial_id = f"{len(self.saved):05}"
        folder = self.folder / f"trial_{trial_id}"
        folder.mkdir()
        (folder / "result.json").write_text("".join(json.dumps(line) + "\n" for line in results))
        if error or status == "ERROR":
            (folder / "error.txt").write_text("Failure # 1")
        trial = {
            "trainable_name": "train",
            "trial_id": trial_id,
            "custom_trial_name": name,
            "relative_logdir": folder.name,
            "status": status,
        }
        run = {"last_result": {"done": saved_done and status == "TERMINATED"}}
        self.saved.append([json.dumps(trial), json.dumps(run)])
        self.state_file.write_text(json.dumps({"trial_data": self.saved}))
        return folder

    @property
    def state_file(self):
        return self.folder / "experiment_state-2025-01-01_00-00-00.json"

    def trials(self):
        return read_search(self.folder).trials

    def draw(self, metric="val_loss", mode="min"):
        return chart.draw(read_search(self.folder), metric, mode)


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Experiment(tmp_path / "storage" / "search")


def run(*words):
    parser = argparse.ArgumentParser()
    timeline.add_arguments(parser)
    return timeline.run(parser.parse_args([str(word) for word in words]))


def brightness(figure):
    return [sum(colour[:3]) for colour in figure.axes[0].collections[0].get_facecolor()]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "scores",
    [[1e308], [0.1, 1e308], [-1e308, 1e308], [0.1, 0.2, 0.3, 0.4, 1e308], [-1.7e308, -1e308, 0.1, 1e308, 1.7e308]],
    ids=str,
)
def test_scores_near_the_largest_float(experiment, scores, mode):
    for index, score in enumerate(scores):
        experiment.add(result(index, index + 1, val_loss=score))
    figure = experiment.draw(mode=mode)
    chart.save(figure, experiment.folder / "timeline.svg")
    worst_first = brightness(figure)[:: -1 if mode == "min" else 1]
    assert len(scores) == 1 or worst_first[0] < worst_first[-1]


@pytest.mark.parametrize(("fields", "busy"), [({"optuna/direction": "minimize"}, "75% busy"), ({}, "1% busy")])
def test_the_pause_between_two_runs_of_a_study_is_not_idle_time(experiment, fields, busy):
    """A card that waits while another works is idle, and so is the short time between two trials."""
    for start, end, card in [(0, 20, 0), (0, 5, 1), (15, 20, 1), (3620, 3630, 0), (3631, 3640, 0), (3629, 3640, 1)]:
        experiment.add(result(start, end, f"n/gpu{card}", val_loss=1.0) | fields)
    figure = experiment.draw()
    assert figure.axes[0].get_title().endswith(f"2 cards {busy}")
    assert ("1 pause, left out (1:00:00)" in [text.get_text() for text in figure.legends[0].texts]) == bool(fields)


def test_statuses(experiment):
    cases = [
        (TrialStatus.FINISHED, result(iteration=2), {}),  # The function returned.
        (TrialStatus.FINISHED, result(iteration=4, done=True), {}),  # ASHA's max_t.
        (TrialStatus.FINISHED, result(), {"error": True}),  # A retry succeeded.
        (TrialStatus.STOPPED, result(done=True), {}),
        (TrialStatus.STOPPED, result(done=True), {"status": "RUNNING"}),  # The saved state lags.
        (TrialStatus.STOPPED, result(iteration=4), {"saved_done": False}),  # The time budget ran out.
        (TrialStatus.FAILED, result(), {"status": "ERROR"}),
        (TrialStatus.UNFINISHED, result(), {"status": "RUNNING", "error": True}),
        (TrialStatus.UNFINISHED, result(), {"status": "PAUSED"}),
    ]
    for _, line, options in cases:
        experiment.add(line, **options)
    assert [trial.status for trial in experiment.trials()] == [status for status, _, _ in cases]


@pytest.mark.parametrize("state", ['{"trial_data": [["{', "[]", '{"trial_data": [["1", "2"]]}'])
def test_results_are_enough_when_the_state_is_unreadable(experiment, state):
    experiment.add(result())
    experiment.add(result(), status="ERROR")
    experiment.state_file.write_text(state)
    assert [(trial.name, trial.status) for trial in experiment.trials()] == [
        ("trial_00000", TrialStatus.FINISHED),
        ("trial_00001", TrialStatus.FAILED),
    ]


def test_the_state_of_a_restored_search_wins(experiment):
    experiment.add(result(), status="ERROR")
    restored = experiment.state_file.read_text().replace("ERROR", "RUNNING")
    (experiment.folder / "experiment_state-2025-01-02_00-00-00.json").write_text(restored)
    assert experiment.trials()[0].status is TrialStatus.UNFINISHED


def test_damaged_lines_are_skipped(experiment):
    folder = experiment.add(result(0, 5, val_loss=1.0), [], result(0, 7, val_loss=math.nan), result(math.nan, 9))
    with (folder / "result.json").open("ab") as file:
        file.write(b'\xff\xfe\n{"val_loss": 0.')
    (trial,) = experiment.trials()
    assert [attempt.end - attempt.start for attempt in trial.attempts] == [7]
    assert math.isnan(trial.metrics["val_loss"])


def test_each_attempt_is_a_bar(experiment):
    experiment.add(result(0, 2), result(0, 4), result(6, 9, "a/b/gpu1"))
    first, second = experiment.trials()[0].attempts
    assert (first.end - EPOCH, second.start - EPOCH, second.cards) == (4, 6, (Card("a/b", "gpu1"),))
    assert [line.get_label() for line in experiment.draw().legends[0].get_lines()] == ["retried or resumed later"]


def test_rows_go_by_node_then_card(experiment):
    experiment.add(result(cards="10.0.0.10/gpu0,10.0.0.2/gpu10,10.0.0.2/gpu2"))
    assert [row.label for row in lay_out(experiment.trials())] == ["10.0.0.2 gpu2", "10.0.0.2 gpu10", "10.0.0.10 gpu0"]


def test_cpu_ranks_get_as_many_rows_as_ran_at_once(experiment):
    experiment.add(result(0, 5, "n/cpu,n/cpu"))
    experiment.add(result(0, 10, "n/cpu"))
    experiment.add(result(5, 10, "n/cpu,n/cpu"))
    assert [row.label for row in lay_out(experiment.trials())] == ["cpu 0", "cpu 1", "cpu 2"]
    assert experiment.draw().axes[0].get_title() == "search: 3 trials, 3 CPU ranks 100% busy"


def test_a_share_of_a_card_counts_as_that_share(experiment):
    experiment.add(result(0, 5, fraction=0.25))
    experiment.add(result(0, 5, fraction=0.25))
    experiment.add(result(5, 10))
    (row,) = lay_out(experiment.trials())
    assert [(bar.offset, bar.height) for bar in row.bars] == [(0, 0.25), (0.25, 0.25), (0, 1)]
    assert busy_share([row], 10) == pytest.approx(0.75)


def test_bars_never_overlap_or_leave_their_row(experiment):
    rng = random.Random(0)
    for _ in range(60):
        start = rng.uniform(0, 90)
        experiment.add(result(start, start + rng.uniform(0, 10), fraction=rng.choice([0.1, 1 / 3, 0.5, 1.0])))
    (row,) = lay_out(experiment.trials())
    assert all(bar.offset + bar.height <= 1 + 1e-6 for bar in row.bars)
    assert busy_share([row], 100) <= 1
    for upper, lower in itertools.combinations(sorted(row.bars, key=lambda bar: bar.offset), 2):
        if upper.attempt.start < lower.attempt.end and lower.attempt.start < upper.attempt.end:
            assert upper.offset + upper.height <= lower.offset + 1e-6


def test_marks_title_and_caption_of_an_unfinished_search(experiment):
    experiment.add(result(0, 2, done=True, val_loss=1))
    experiment.add(result(2, 5, val_loss=math.inf), status="ERROR")
    experiment.add(result(0, 10, "n/gpu1", iteration=3, val_loss=0.5), status="RUNNING")
    experiment.add(status="ERROR")
    experiment.add(status="PENDING")
    figure = experiment.draw()
    assert figure.axes[0].get_title() == "search (unfinished): 5 trials, 2 cards 75% busy"
    assert {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines} == {
        "best": [[10, 1]],
        "stopped early": [[2, 0]],
        "failed": [[5, 0]],
        "unfinished": [[10, 1]],
    }
    legend = figure.legends[0]
    assert "1 failed before the first report, 1 with no cards reported" in legend.get_title().get_text()
    assert legend.get_texts()[-1].get_text() == "no finite score"


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_better_is_brighter_despite_a_diverged_trial(experiment, mode, sign):
    for index, score in enumerate([0.1, 0.2, 0.3, 0.4, 1e9]):
        experiment.add(result(index, index + 1, val_loss=sign * score))
    best, _, _, worst, diverged = brightness(experiment.draw(mode=mode))
    assert best > worst + 0.1 > diverged


@pytest.mark.parametrize(
    ("metrics", "words", "expected"),
    [
        ({"acc": 1, "val_loss": 1}, [], ("val_loss", "min")),
        ({"note": "x", "flag": True, "pid": 3, "acc": 1, "mse": 1}, [], ("acc", "max")),
        ({"val": {"MAE": 1}}, [], ("val/MAE", "min")),
        ({"answer_f1": 1}, [], ("answer_f1", "max")),
        ({"val_loss": 1, "gap": 1}, ["--metric", "gap", "--mode", "min"], ("gap", "min")),
        ({}, [], (None, "max")),
    ],
)
def test_metric_and_mode(experiment, monkeypatch, metrics, words, expected):
    experiment.add(result(**metrics))
    calls = []
    monkeypatch.setattr(chart, "draw", lambda search, *choice: calls.append(choice))
    monkeypatch.setattr(chart, "save", lambda *_: None)
    run(experiment.folder, *words)
    assert calls == [expected]


@pytest.mark.parametrize("metrics", [{}, {"val_loss": 0.0}, {"val_loss": math.nan}])
def test_one_instant_trial_in_a_storage_folder(experiment, tmp_path, metrics):
    experiment.add(result(0, 0, **metrics))
    assert run(experiment.folder.parent) == 0
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_plain_text(experiment, tmp_path):
    names = {
        r"$\frac{$ and $x^2$ \$": r"$\frac{$ and $x^2$ \$",
        "a\nb\x00\x1b[0m\u202e": r"a\nb\x00\x1b[0m\u202e",
        "<é&試\ud800>": r"<é&\u8a66\ud800>",
        "a" * 5000 + "z": "a" * 25 + "…" + "a" * 33 + "z",
    }
    for index, name in enumerate(names):
        experiment.add(result(cards=f"$\\x{index}$/gpu0", **{"$\\bad$\t": index}), name=name)
    with matplotlib.rc_context({"text.usetex": True}):
        figure = experiment.draw("$\\bad$\t")
        chart.save(figure, tmp_path / "out.svg")
    assert [text.get_text() for text in figure.axes[0].texts] == list(names.values())
    assert not any(text.get_parse_math() or text.get_usetex() for text in figure.axes[0].texts)
    assert figure.axes[1].get_ylabel() == "last $\\bad$\\t\n(lower is better)"
    ElementTree.parse(tmp_path / "out.svg")


def test_start_up_is_not_busy_and_the_best_trial_is_marked(experiment):
    experiment.add(result(0, 10, val_loss=2.0) | {"ranks/working_from": EPOCH + 8})
    experiment.add(result(0, 10, "n/gpu1", val_loss=1.0) | {"config": {"lr": 0.012345, "kind": "wide"}}, name="second")
    experiment.add(result(0, 10, "n/gpu2", val_loss=0.0), status="ERROR")
    assert busy_share(lay_out(experiment.trials()), 10) == pytest.approx(22 / 30)
    figure = experiment.draw()
    (star,) = (line for line in figure.axes[0].lines if line.get_label() == "best")
    assert star.get_xydata().tolist() == [[10, pytest.approx(1)]]
    assert figure.legends[0].get_title().get_text().endswith("Best: second, with val_loss 1. lr=0.0123, kind=wide")
    assert figure.axes[0].collections[1].get_paths()[0].get_extents().x1 == 8


def test_500_trials(experiment):
    for index in range(500):
        turn, card = divmod(index, 8)
        experiment.add(result(turn * 60, turn * 60 + 60, f"n/gpu{card}", val_loss=index))
    figure = experiment.draw()
    assert figure.axes[0].get_title() == "search: 500 trials, 8 cards 99% busy"
    assert len(brightness(figure)) == 500


def test_folders_that_are_no_search(experiment, tmp_path):
    with pytest.raises(ValueError, match="found no experiment_state"):
        run(experiment.folder)
    trial = experiment.add(result())
    Experiment(experiment.folder.with_name("other")).add(result())
    for path, message in [
        (tmp_path / "missing", "no such local folder"),
        (experiment.state_file, "that is a file"),
        (trial, "one trial's folder. Give its parent: .*search"),
        (experiment.folder.parent, r"2 searches. Give one of them:\n.*other.*\n.*search"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(path)


@pytest.mark.parametrize(
    ("results", "status", "message"),
    [
        ([{"val_loss": 1}], "TERMINATED", "which cards.*TuneReportCallback"),
        ([], "ERROR", "every trial failed"),
        ([], "PENDING", "no results yet"),
    ],
)
def test_searches_with_nothing_to_draw(experiment, results, status, message):
    experiment.add(*results, status=status)
    with pytest.raises(ValueError, match=message):
        run(experiment.folder)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric", "loss"], "Try: --metric val_loss"),
        (["-o", "picture"], "Try: -o timeline.png"),
        (["-o", "missing/out.png"], "Cannot write the picture to 'missing/out.png'"),
    ],
)
def test_bad_options(experiment, words, message):
    experiment.add(result(val_loss=1))
    with pytest.raises(ValueError, match=message):
        run(experiment.folder, *words)


def test_without_matplotlib(experiment, pytestconfig):
    experiment.add(result())
    script = (
        "import argparse, sys; sys.modules['matplotlib'] = None\n"
        "from lightning_tune_dp._cli import timeline\n"
        "parser = argparse.ArgumentParser(); timeline.add_arguments(parser); timeline.run(parser.parse_args())"
    )
    command = [sys.executable, "-c", script, str(experiment.folder)]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120)
    assert process.stderr.splitlines()[-1].endswith('pip install "lightning-tune-dp[timeline]"')


def test_a_trial_widens_over_the_cards_that_it_borrows(tmp_path):
    loans = f"n/gpu1 {EPOCH + 2} {EPOCH + 4} inf,n/gpu2 {EPOCH + 2} {EPOCH + 4} {EPOCH + 6},n/gpu3 1 2,,"
    (tmp_path / "trial").mkdir()
    line = result(0, 10, "n/gpu0,n/gpu1", done=True, val_loss=1, **{"ranks/borrowed": loans})
    (tmp_path / "trial/result.json").write_text(json.dumps(line))
    rows = lay_out((search := read_search(tmp_path)).trials)
    stays = {row.label: [(bar.attempt.start - EPOCH, bar.attempt.end - EPOCH) for bar in row.bars] for row in rows}
    assert stays == {"gpu0": [(0, 10)], "gpu1": [(2, 10)], "gpu2": [(2, 6)]}
    assert busy_share(rows, 10) == pytest.approx((10 + 6 + 2) / 30)
    axes = chart.draw(search, "val_loss", "min").axes[0]
    assert [text.get_text() for text in axes.texts] == ["trial", "+ trial", "+ trial"]
    assert [len(line.get_xdata()) for line in axes.lines] == [1]
