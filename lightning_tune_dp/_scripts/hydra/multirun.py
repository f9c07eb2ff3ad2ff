"""A multirun as the caller sees it: batches of jobs from a sweeper, and their returns in order."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from lightning_tune_dp._optuna.open_trials import OpenTrial, OpenTrials, Result
from lightning_tune_dp._optuna.study_run import Limits, StudyRun
from lightning_tune_dp._ranks import local_ray
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._scripts import remarks
from lightning_tune_dp._scripts.hydra import desk
from lightning_tune_dp._scripts.hydra.job import Job
from lightning_tune_dp._tune.request import Request

_log = logging.getLogger("hydra_plugins.tune_dp_launcher")


class Multirun:
    def __init__(
        self, context: HydraContext, task: TaskFunction, config: DictConfig, options: Mapping[str, Any]
    ) -> None:
        self._context, self._task, self._config, self._request = context, task, config, Request(**options)
        self._run: StudyRun | None = None

    def launch(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        importing.refuse_to_start_others()
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        _log.info("Launching %d jobs side by side", len(job_overrides))
        configs = [self._config_of(number, each) for number, each in enumerate(job_overrides, first)]
        with remarks.quiet_optuna():
            run = self._run = self._run or self._begin()
            start = len(desk.current.configs)
            desk.current.configs += configs
            try:
                # A sweeper that learns from its jobs sends many small batches, so the processes stay for the next.
                run.to_its_end(Limits(start + len(configs), None, None), keeps_slots=True)
            except BaseException:
                self._run = None
                raise
        returns = [desk.current.returns.pop(number) for number in range(start, start + len(configs))]
        if any(each.status is JobStatus.FAILED for each in returns):  # most sweepers end here, and tell nobody
            run.let_go()
        return returns

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        _log.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _begin(self) -> StudyRun:
        remarks.start_over()
        callbacks = self._context.callbacks.callbacks
        callbacks[:] = [each for each in callbacks if not isinstance(each, _LettingGo)]
        desk.current = desk.Desk(list(callbacks))
        study, job = optuna.create_study(sampler=optuna.samplers.RandomSampler()), Job(self._context, self._task)
        run = StudyRun(study, job, self._request, _Jobs(study, (Exception,), (), None), job.program.imports)
        callbacks.append(_LettingGo(run))
        local_ray.start()
        return run


class _Jobs(OpenTrials):
    def tell(self, opened: OpenTrial, result: Result) -> bool:
        number = opened.trial.number
        desk.current.leave(number)
        with suppress(SystemExit, KeyboardInterrupt):  # these end the multirun, as under Hydra's own launcher
            try:
                result()
            except Exception as error:
                overrides = list(desk.current.configs[number].hydra.overrides.task)
                failed = desk.current.returns.setdefault(number, JobReturn(overrides))
                failed.status, failed.return_value = JobStatus.FAILED, error
        return super().tell(opened, result)


class _LettingGo(Callback):
    def __init__(self, run: StudyRun) -> None:
        self._run = run

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        self._run.let_go()
