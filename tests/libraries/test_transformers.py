"""Hugging Face's Trainer and models, on tiny ones built from a config."""

import runpy
from datetime import timedelta
from functools import partial

import lightning.pytorch as pl
import optuna
import pytest
import torch
from ray import tune
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from lightning_tune_dp import run_on_ranks, with_devices
from lightning_tune_dp._ranks.transport.digests import digest
from tests.loopback import ROOT
from tests.one_device import in_pieces
from tests.searches import assert_no_errors, run_example, search
from tests.ways import CALLS, STEP, assert_exact

pytestmark = pytest.mark.usefixtures("cluster")


def save_tiny_model(folder):
    set_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    GPT2LMHeadModel(
        GPT2Config(vocab_size=8, n_positions=32, n_embd=8, n_layer=1, n_head=1, **no_dropout)
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "the", "a", "is", "of", "to"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture
def tiny_model(tmp_path):
    save_tiny_model(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_two_reused_trials_take_one_devices_steps_and_reach_its_loss(tiny_model, monkeypatch, capfd):
    example = runpy.run_path(str(ROOT / "examples/hf_trainer.py"))
    config, tokens = {"lr": 0.01, "epochs": 2}, [number * number % 7 for number in range(32 * 48)]
    load_model = partial(AutoModelForCausalLM.from_pretrained, tiny_model)
    trainable = tune.with_parameters(
        with_devices(example["train"], 2, cpus_per_device=4), load_model=load_model, tokens=tokens
    )
    results = search(trainable, config, num_samples=2)
    assert_no_errors(results)
    assert results[0].metrics["pid"] == results[1].metrics["pid"]
    assert "DistributedDataParallel on 2 ranks, whole batch 8" in capfd.readouterr().out

    alone = []
    monkeypatch.setitem(example["train"].__globals__, "report", alone.append)
    example["train"](config, load_model, tokens)
    assert alone[-1]["eval_loss"] < alone[0]["eval_loss"] - 0.01
    for result in results:
        assert result.metrics["steps"] == alone[-1]["steps"] == 8
        assert result.metrics["eval_loss"] == pytest.approx(alone[-1]["eval_loss"], abs=1e-4)


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        options = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **options))

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def padded(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def fit_on_texts(kind, count, make_trainer, **options):
    texts = [torch.arange(number, number + 2 + number * number % 17) % 16 for number in range(count)]
    model, trainer = kind(), make_trainer(**options)
    trainer.fit(model, *[DataLoader(texts, batch_size=8, collate_fn=padded)] * 2)
    return model.state_dict(), dict(trainer.callback_metrics)


@pytest.mark.parametrize("size", [None, 3])
def test_a_language_model_with_padding_is_divided_as_a_whole_step(size):
    program = partial(fit_on_texts, LanguageModel, 30, accumulate_grad_batches=2)
    assert_exact(program, STEP, 2, in_pieces(size), tolerance=1e-5)


class FromHiddenStates(LanguageModel):
    def training_step(self, batch, batch_idx):
        return self.model(**batch, output_hidden_states=True).hidden_states[1][:, 0].std(0).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


@pytest.mark.parametrize("size", [None, 3])
def test_hidden_states_are_whole_on_every_rank(size):
    program = partial(fit_on_texts, FromHiddenStates, 16, max_epochs=1)
    assert_exact(program, CALLS, 2, in_pieces(size), tolerance=1e-5)


@pytest.mark.slow
def test_the_example_as_a_script(tiny_model, capfd):
    run_example("hf_trainer.py", "--model", tiny_model, "--devices", 1, "--trials", 1, "--texts", 32)
    assert "after 4 steps" in capfd.readouterr().out


def trainer_of(folder, rate=0.01, **options):
    data = [{"input_ids": [number % 7] * 4, "labels": [number % 7] * 4} for number in range(16)]
    quietly = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = TrainingArguments("output", learning_rate=rate, num_train_epochs=2, eval_strategy="epoch", **quietly)
    model_init = lambda: AutoModelForCausalLM.from_pretrained(folder)  # noqa: E731
    return Trainer(args=arguments, model_init=model_init, train_dataset=data, eval_dataset=data, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["optuna", "ray"])
def test_its_own_search_ends_with_a_pointer(tiny_model, backend):
    def search_inside(trials):
        options = {"pruner": optuna.pruners.ThresholdPruner(upper=0)} if backend == "optuna" else {}
        trainer = trainer_of(tiny_model)
        return trials and trainer.hyperparameter_search(lambda trial: {}, n_trials=trials, backend=backend, **options)

    run_on_ranks(search_inside, 0, devices=2)  # the imports would take longer than the timeout
    with pytest.raises(Exception, match=r"hyperparameter_search` cannot .*`optimize`"):
        run_on_ranks(search_inside, 2, devices=2, timeout=timedelta(seconds=5))


def test_trials_with_pruning_as_the_manual_has_them(tiny_model):
    class Prune(TrainerCallback):
        def __init__(self, trial):
            self.trial = trial

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            self.trial.report(metrics["eval_loss"], state.global_step)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def fine_tune(trial):
        trainer = trainer_of(tiny_model, trial.suggest_float("lr", 1e-6, 0.1), callbacks=[Prune(trial)])
        trainer.train()
        return trainer.state.log_history[-2]["eval_loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for rate in (0.05, 1e-6, 0.05):
        study.enqueue_trial({"lr": rate})
    study.optimize(lambda trial: run_on_ranks(fine_tune, trial, devices=2), n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]


def test_a_pair_of_sentences_has_one_digest_so_that_the_ranks_samples_agree():
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    words.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B:1")
    assert len({digest(words.encode("a", "b")) for _ in range(30)}) == 1
    assert digest(words.encode("a", "b")) != digest(words.encode("b", "a"))
