"""Tunes a Hugging Face `Trainer` with DDP in each trial, and the same whole batch on any number of devices.

It fine-tunes a small language model on the text of Python's own help topics. Needs the `transformers` extra.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch.distributed as dist
from ray import tune
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed

from lightning_tune_dp import report, run_on_ranks, with_devices

WHOLE_BATCH, LENGTH = 8, 32


class ReportToTune(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        report({"eval_loss": metrics["eval_loss"], "steps": state.global_step})


def fine_tune(config: dict, load_model: Callable, tokens: list[int]) -> None:
    """Runs on every rank. TrainingArguments picks its device as it is made, so it has to be made here."""
    ranks = dist.get_world_size()
    if WHOLE_BATCH % ranks:
        raise ValueError(f"A batch of {WHOLE_BATCH} cannot be divided evenly among {ranks} devices.")
    texts = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH + 1, LENGTH)]
    rows = [{"input_ids": text, "labels": text} for text in texts]
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=WHOLE_BATCH // ranks,
        per_device_eval_batch_size=WHOLE_BATCH // ranks,
        learning_rate=config["lr"],
        num_train_epochs=config["epochs"],
        eval_strategy="epoch",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    set_seed(0)
    trainer = Trainer(
        load_model(), arguments, train_dataset=rows[16:], eval_dataset=rows[:16], callbacks=[ReportToTune()]
    )
    trainer.train()
    if dist.get_rank() == 0:
        wrapper, batch = type(trainer.model_wrapped).__name__, arguments.train_batch_size * arguments.world_size
        print(f"{wrapper if ranks > 1 else 'One device'} on {arguments.world_size} ranks, whole batch {batch}")


def train(config: dict, load_model: Callable, tokens: list[int]) -> None:
    run_on_ranks(fine_tune, config, load_model, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--devices", type=int, default=2, help="for each trial")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--texts", type=int, default=96, help=f"of {LENGTH} tokens each")
    options = parser.parse_args()
    text = "".join(topics.values())[: 20 * LENGTH * options.texts]
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"][: LENGTH * options.texts]
    load_model = partial(AutoModelForCausalLM.from_pretrained, options.model)
    with tempfile.TemporaryDirectory() as storage:
        best = (
            tune.Tuner(
                tune.with_parameters(with_devices(train, options.devices), load_model=load_model, tokens=tokens),
                param_space={"lr": tune.loguniform(1e-5, 5e-4), "epochs": 2},
                tune_config=tune.TuneConfig(
                    metric="eval_loss", mode="min", num_samples=options.trials, reuse_actors=True
                ),
                run_config=tune.RunConfig(storage_path=storage, verbose=0),
            )
            .fit()
            .get_best_result()
        )
    print(f"Best config: {best.config}, loss {best.metrics['eval_loss']:.3f} after {best.metrics['steps']} steps")
