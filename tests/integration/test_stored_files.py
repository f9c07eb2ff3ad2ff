"""Files that earlier releases have written open whole, and new ones name no other private path."""

import pickle
import re
import shutil
import zipfile
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning
from darts.models import NLinearModel

from tests.models import Witness, build, loader
from tests.stored import write

pytestmark = pytest.mark.usefixtures("cluster")
FORMAT_1 = Path(write.__file__).parent / "format_1"


def private_paths(folder):
    found = set()
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        assert not zipfile.is_zipfile(path) or b"data.pkl" in content  # torch does not compress
        found |= set(re.findall(rb"lightning_tune_dp\._[a-z_.]+", content))
    return {name.decode().removeprefix("lightning_tune_dp._lightning.") for name in found}


def test_pickled_trainers_of_format_1_train():
    ddp, fsdp = pickle.loads((FORMAT_1 / "trainers.pickle").read_bytes())
    for pl, trainer, step in ((lightning.pytorch, ddp, 4), (pytorch_lightning, fsdp, 8)):
        trainer.fit(model := build(pl, Witness), loader(16, 4))
        assert (len(set(model.pids)), len(model.steps[0])) == (2, step)


@pytest.mark.parametrize("best", [False, True])
def test_darts_checkpoints_of_format_1_load_and_train_on(tmp_path, best):
    shutil.copytree(FORMAT_1 / "darts", tmp_path / "darts")
    model = NLinearModel.load_from_checkpoint("darts", ".", best=best)
    np.testing.assert_allclose(model.predict(3, write.series()).values(), np.load(FORMAT_1 / "forecast.npy"))
    model.fit(write.series(), val_series=write.series(), epochs=2)
    assert model.trainer.callback_metrics["val_MeanAbsoluteError"] > 0


def test_new_files_name_no_new_private_path(tmp_path):
    write.write()
    assert private_paths(FORMAT_1) == {"binding", "launcher", "metric_objects"}
    assert private_paths(tmp_path) == {"binding", "launcher"}
