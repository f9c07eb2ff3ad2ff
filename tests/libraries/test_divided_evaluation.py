"""Stock models that set an attribute in their forward pass are still evaluated on all ranks at once."""

import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from darts.models import NLinearModel, TFTModel
from darts.utils.timeseries_generation import sine_timeseries
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

from lightning_tune_dp import TuneDDPStrategy
from tests.one_device import run, warnings_said
from tests.searches import note, notes

pytestmark = pytest.mark.usefixtures("cluster")
BATCHES = 20


class NotesItsBatches:
    def on_validation_batch_end(self, *args, **kwargs):
        note("batches", os.getpid())


def assert_divided(said):
    assert not [each for each in said if "Every rank runs every batch" in each]
    assert 0 < notes("batches").count(os.getpid()) <= BATCHES // 2 + 4  # the first batches may run everywhere


class Classifier(NotesItsBatches, pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = BertConfig(vocab_size=16, max_position_embeddings=8, num_labels=3, initializer_range=0.5, **sizes)
        self.model = BertForSequenceClassification(config).double()

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))


def test_a_hugging_face_classifier():
    """Its first forward pass sets `config.problem_type`."""

    def program(make_trainer):
        Path("batches").unlink(missing_ok=True)
        texts = [{"input_ids": torch.randint(1, 16, (6,)), "labels": row % 3} for row in range(3 * BATCHES - 1)]
        (result,) = make_trainer().validate(model := Classifier(), DataLoader(texts, 3), verbose=False)
        return result["val_loss"], model.model.config.problem_type

    (expected, problem_type), _ = run(program, None)
    actual, said = run(program, 2)
    assert actual == (pytest.approx(expected, abs=1e-6), problem_type)
    assert_divided(said)


class Noting(NotesItsBatches, pytorch_lightning.Callback):
    pass


TFT = {"hidden_size": 4, "num_attention_heads": 1, "dropout": 0.0, "add_relative_index": True}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(TFTModel, TFT, id="the attention of the last batch"),
        pytest.param(NLinearModel, {"use_reversible_instance_norm": True}, id="reversible instance norm"),
    ],
)
def test_a_darts_model(kind, options):
    def val_loss(**ranks):
        Path("batches").unlink(missing_ok=True)
        quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
        settings = quiet | ranks | {"num_sanity_val_steps": 0, "callbacks": [Noting()]}
        model = kind(6, 2, n_epochs=1, batch_size=4, random_state=0, pl_trainer_kwargs=settings, **options)
        model.fit(sine_timeseries(length=19), val_series=sine_timeseries(length=4 * BATCHES + 7, value_frequency=0.07))
        return model.trainer.callback_metrics["val_loss"].item()

    expected = val_loss()
    assert len(notes("batches")) == BATCHES
    with warnings_said() as said:
        assert val_loss(devices=2, strategy=TuneDDPStrategy(split_batches=True)) == pytest.approx(expected, abs=1e-6)
    assert_divided(said)
