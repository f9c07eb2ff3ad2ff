"""The job as many people write it: the function imports Lightning, and the model is in a module of its own."""

from ray import tune

from lightning_tune_dp import with_devices


def ours(accelerator):
    def train(config):
        import lightning.pytorch as pl

        from benchmarks import job
        from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback

        job.hush()
        callbacks = [TuneReportCallback()]
        trainer = pl.Trainer(max_epochs=job.EPOCHS, strategy=TuneDDPStrategy(), callbacks=callbacks, **job.QUIET)
        trainer.fit(job.Classifier(), *job.loaders())

    return with_devices(train, 2, accelerator=accelerator)


def one_device(accelerator):
    def train(config):
        import lightning.pytorch as pl
        from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        from benchmarks import job

        job.hush()
        callbacks = [TuneReportCheckpointCallback()]
        trainer = pl.Trainer(
            max_epochs=job.EPOCHS, accelerator=accelerator, devices=1, callbacks=callbacks, **job.QUIET
        )
        trainer.fit(job.Classifier(), *job.loaders())

    return tune.with_resources(train, {"cpu": 1, "gpu": int(accelerator == "gpu")})
