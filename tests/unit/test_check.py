"""`lightning-tune-dp check` on planted faults."""

from dataclasses import replace

import pytest

from lightning_tune_dp._cli import findings
from lightning_tune_dp._cli.findings import Observation, RankObservation
from lightning_tune_dp._cli.main import main


def rank(card, **changes):
    return replace(RankObservation("node", f"gpu{card}", f"GPU-{card}", {"cpu": 2, "cuda": 2}), **changes)


FIRST, SECOND = (Observation(True, [rank(card), rank(card + 1)], 1e-16) for card in (0, 2))


@pytest.mark.parametrize(
    ("second", "failed", "cure"),
    [
        (SECOND, [], "All checks passed"),
        (
            replace(SECOND, ranks=[rank(0), rank(3)]),
            ["each rank has its own card", "every card is used"],
            "gpu0 of node",
        ),
        (replace(SECOND, met_the_others=False), ["trials run side by side"], "ray status"),
        (replace(SECOND, ranks=[rank(2), rank(3, sums={"cpu": 2, "cuda": 1})]), ["CUDA tensors reduce"], "NCCL_P2P"),
        (replace(SECOND, ranks=[rank(2), rank(3, sums={"cuda": 2})]), ["CPU tensors reduce"], "gloo"),
        (replace(SECOND, difference_from_one_device=float("nan")), ["split batches match one device"], "Gradients"),
        ("CUDA out of memory", ["trials finish", "every card is used"], "gpu_memory_gb"),
        (None, ["trials finish", "every card is used"], "--timeout"),
    ],
)
def test_each_fault_is_named_with_its_cure(second, failed, cure):
    found = findings.judge([FIRST, second], trials=2, gpus=4)
    assert [finding.check for finding in found if finding.problem] == failed
    assert cure in findings.table(found)


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "1e300"])
def test_a_timeout_that_cannot_be_kept_is_refused_before_anything_starts(seconds, capsys):
    assert main(["check", "--timeout", seconds]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "Try: --timeout 300" in printed.err) == ("", True)


def test_bad_input_is_one_line(capsys, tmp_path):
    assert main(["check", "--devices", "0"]) == main(["timeline", str(tmp_path)]) == 2
    assert [line[:19] for line in capsys.readouterr().err.splitlines()] == ["lightning-tune-dp: "] * 2
