"""The job as a script that knows nothing of the package."""

import argparse

import job
import lightning.pytorch as pl

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--accelerator")
arguments = parser.parse_args()

job.hush()
pl.seed_everything(arguments.seed)
trainer = pl.Trainer(max_epochs=job.EPOCHS, accelerator=arguments.accelerator, devices=1, **job.QUIET)
trainer.fit(job.Classifier(), *job.loaders(job.BATCH * job.RANKS))
