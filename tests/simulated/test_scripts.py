"""Scripts that know nothing of the package, on cards."""

import pytest

from tests import scripts
from tests.integration.test_installed import (  # noqa: F401 (pytest collects them here)
    expected,
    installed,
    test_a_multirun_scores_as_the_script_does_by_hand,
    test_a_sweep_scores_as_the_script_does_by_hand,
)
from tests.simulated import cards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_cluster")]


def test_a_script_that_asks_for_the_first_card_gets_its_trials_own():
    scripts.write(
        """
        import time
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        torch.zeros(1).cuda()
        note()
        os.makedirs(f"met/{os.getpid()}")
        while len(os.listdir("met")) < 2:
            time.sleep(0.05)
        assert fit(accelerator="gpu", devices=[0]).strategy.root_device.type == "cuda"
        """
    )
    assert scripts.main(["sweep", "--cpus-per-device", "0.5", "train.py", "--lr", "choice(0.1, 0.2)"]) == 0
    for trial in scripts.trials():
        assert trial.value == pytest.approx(scripts.by_hand("--lr", trial.params["lr"]), rel=1e-5)
    assert len(set(cards.one_card_each([each["pid"] for each in scripts.notes()]))) == 2


def test_a_batch_that_is_computed_from_the_number_of_cards_is_refused_on_several(capfd):
    script = scripts.write("fit(batch=6 * torch.cuda.device_count())")
    assert scripts.main(["sweep", "--devices", "2", "--cpus-per-device", "0.1", script, "--lr", "choice(0.1)"]) == 1
    assert "computes with `device_count`, which is 2" in "".join(capfd.readouterr())
