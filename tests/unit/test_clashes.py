"""Which uses of a file stop a trial, and when trials run side by side again."""

import pytest

from lightning_tune_dp._optuna.clashes import Clashes, Use

USES = {"r": Use.READ, "u": Use.READ_OF_UNKNOWN_ORIGIN, "w": Use.WRITE, "d": Use.REMOVAL}


@pytest.mark.parametrize(
    ("uses", "stopped"),
    [
        ("0r 1r", ""),
        ("0w 0r 0d", ""),
        ("0w 1w", ""),
        ("0w 0d 1w 1d", ""),
        ("0w 1r", "1"),
        ("0w 1w 0r", "0"),
        ("0w 1d", "1"),
        ("0d 1r", "1"),
        ("0r 1w", "01"),
        ("0u", "0"),
    ],
)
def test_two_trials_and_one_file(uses, stopped):
    clashes = Clashes()
    attempts = [clashes.begin(0), clashes.begin(1)]
    for number, use in uses.split():
        clashes.note(attempts[int(number)], USES[use], "file")
    assert "".join(str(each.number) for each in attempts if each.clash) == stopped
    assert clashes.go_one_at_a_time == bool(stopped)


def test_a_checkpoint_is_not_written_over_while_its_trial_runs():
    clashes = Clashes()
    attempts = [clashes.begin(0), clashes.begin(1)]
    for attempt in attempts:
        clashes.note(attempt, Use.WRITE, "best-v1.ckpt")
    assert [each.clash for each in attempts] == ["", "best-v1.ckpt"]


def run_alone(clashes, uses, path):
    attempt = clashes.begin(0)
    for use in uses:
        clashes.note(attempt, USES[use], path)
    clashes.end(attempt, is_complete=True)
    assert not attempt.clash


def two_at_once(clashes, *paths):
    attempts = [clashes.begin(0), clashes.begin(1)]
    for attempt, path in zip(attempts, paths, strict=True):
        clashes.note(attempt, Use.READ_OF_UNKNOWN_ORIGIN, path)
    for attempt in attempts:
        clashes.end(attempt, is_complete=not attempt.clash)
    return [bool(each.clash) for each in attempts]


def test_native_code_is_trusted_once_its_names_have_differed_and_each_round_alone_is_longer():
    clashes = Clashes()
    assert two_at_once(clashes, "a", "b") == [True, True]
    for path in "aaa":
        run_alone(clashes, "u", path)
        assert clashes.go_one_at_a_time
    run_alone(clashes, "u", "b")
    assert not clashes.go_one_at_a_time
    assert two_at_once(clashes, "c", "d") == [False, False]
    assert two_at_once(clashes, "e", "e") == [True, True]
    for path in "fgh":
        assert clashes.go_one_at_a_time
        run_alone(clashes, "wr", path)
    assert not clashes.go_one_at_a_time


def test_what_only_stopped_trials_have_used_is_cleared_away(tmp_path):
    clashes = Clashes()
    first, second, sound = map(clashes.begin, range(3))
    (cache := tmp_path / "cache").mkdir()
    of_both, of_the_second, shared, apart = cache / "0", cache / "1", tmp_path / "shared", tmp_path / "apart"
    for attempt, paths in {first: [of_both, shared], second: [of_both, of_the_second, apart], sound: [shared]}.items():
        for path in paths:
            path.touch()
            clashes.note(attempt, Use.WRITE, str(path))
    clashes.note(first, Use.READ, str(of_both))
    first.is_void = second.is_void = True
    clashes.clear_away(map(str, (of_both, shared)), map(str, (cache, of_the_second, apart)))
    assert sorted(tmp_path.iterdir()) == [apart, shared]
