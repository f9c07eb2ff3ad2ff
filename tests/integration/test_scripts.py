"""Programs with a process and a Ray of their own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import ray
from nbclient import NotebookClient

from tests.searches import is_running, notes, run_python, wait_until, write_script

pytestmark = pytest.mark.usefixtures("no_cluster")

MODEL = """
import os, psutil, ray, torch
import lightning.pytorch as pl
from lightning_tune_dp import TuneDDPStrategy

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.seen = self.all_gather(torch.tensor([os.getpid(), VERSION])).tolist()
        print("printed by rank", self.global_rank)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit():
    model = Model()
    trainer = pl.Trainer(strategy=TuneDDPStrategy(split_batches=False), devices=2, accelerator="cpu", max_epochs=1)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 1)))
    return model.seen
"""


@pytest.mark.slow
def test_a_script_runs_once_on_a_private_ray_of_its_own():
    script = f"""{MODEL.replace("VERSION", "1")}
print("the script's top level")
seen = fit()
assert seen[0][0] == os.getpid() != seen[1][0]
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
listening = {{each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"}}
print("listening on", *sorted({{address.removeprefix("::ffff:") for address in listening}}), ".")
(server,) = (each for each in family if each.name() == "gcs_server")
print("usage stats", server.environ().get("RAY_USAGE_STATS_ENABLED"))
print("dashboard", repr(ray._private.worker.global_worker.node.webui_url or None))
open("pids", "w").write(str([process.pid for process in family]))
"""
    # The package has to do without the tests' settings. HOME still keeps Ray from looking for a cloud.
    hidden = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")
    output = run_python(
        write_script(script), env={name: value for name, value in os.environ.items() if name not in hidden}
    )
    assert output.count("the script's top level") == output.count("GPU available") == 1
    assert "printed by rank 1" in output
    assert "listening on 127.0.0.1 ." in output
    assert "dashboard None" in output
    assert "usage stats 0" in output
    wait_until(lambda: not any(map(is_running, notes("pids")[0])), seconds=10)


@pytest.mark.slow
def test_a_notebook_redefines_its_model_and_fits_again():
    cells = [MODEL.replace("VERSION", "1"), "first = fit()", MODEL.replace("VERSION", "2"), "second = fit()"]
    cells += ["print([row[1] for row in first + second], first[1][0] == second[1][0])"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=200, kernel_name="python3").execute()
    assert "[1, 1, 2, 2] True" in "".join(output.get("text", "") for output in notebook.cells[-1].outputs)


SPAWNING = """
import collections, multiprocessing, sys
import lightning.pytorch as pl, optuna, torch
from torch.utils.data import DataLoader, Dataset, default_collate
from lightning_tune_dp import TuneDDPStrategy, optimize
from tests.models import QUIET

Batch = collections.namedtuple("Batch", "x")
SCALE = 1.0

class Data(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([SCALE * index / 8])

def collate(samples):
    return Batch(default_collate(samples))

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))

    def training_step(self, batch):
        return (self.weight * batch.x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit(trial=None, **options):
    loader = DataLoader(Data(), 4, num_workers=1, collate_fn=collate, multiprocessing_context=CONTEXT)
    pl.Trainer(max_epochs=1, **QUIET | options).fit(model := Model(), loader)
    return model.weight.item()

if __name__ == "__main__":
    SCALE, CONTEXT = 2.0, None if sys.argv[1] == "for all" else "spawn"  # only a forked worker sees the new scale
    if CONTEXT is None:
        multiprocessing.set_start_method("spawn")
    optimize(study := optuna.create_study(), fit, 1, n_trials=1)
    found = [fit(strategy=TuneDDPStrategy(), devices=2), study.best_value]
    torch.testing.assert_close(found, [fit(devices=1)] * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["for all", "for the loader"])
def test_spawned_workers_know_the_scripts_classes(where):
    run_python(write_script(SPAWNING), where)


SEARCH = """
import os, sys, time
import lightning.pytorch as pl, psutil, ray
from ray import tune
from lightning_tune_dp import TuneReportCallback, with_devices
from tests.models import QUIET, Regression, build, from_every_rank, loader
from tests.searches import first_time, note

HERE = os.getcwd()

class Model(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 0:
            pids = from_every_rank([os.getpid(), *(child.pid for child in psutil.Process().children())])
            if self.global_rank == 0:
                note(f"{HERE}/epochs", self.current_epoch)
                if self.current_epoch in (2, 3) and first_time(f"{HERE}/paused in {self.current_epoch}"):
                    note(f"{HERE}/pids {self.current_epoch}", sum(pids, []))
                    time.sleep(300)

def train(config):
    trainer = pl.Trainer(strategy="tune_ddp", callbacks=[TuneReportCallback()], max_epochs=4, **QUIET)
    trainer.fit(build(pl, Model), loader(8, 2, num_workers=1), loader(4, 2))

class Told(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        note(f"{HERE}/told", result["training_iteration"])

ray.init(address=sys.argv[1])
if os.path.exists("search"):
    tuner = tune.Tuner.restore(f"{HERE}/search", with_devices(train, 2))
else:
    run = tune.RunConfig(name="search", storage_path=HERE, callbacks=[Told()])
    tuner = tune.Tuner(with_devices(train, 2), run_config=run)
tuner.fit()
"""


@pytest.mark.slow
def test_a_killed_driver_and_ctrl_c_leave_nothing_and_the_search_is_restored(monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")  # so the killed driver has saved no result
    (scratch := Path("scratch").resolve()).mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    address = ray.init(num_cpus=2, include_dashboard=False).address_info["address"]
    for epoch, signal_number in ((2, signal.SIGKILL), (3, signal.SIGINT)):
        with open("output", "a") as output:
            driver = subprocess.Popen([sys.executable, write_script(SEARCH), address], stdout=output, stderr=output)
        try:
            pids = wait_until(lambda epoch=epoch: notes(f"pids {epoch}"))[0]
            assert len(pids) == 4  # two ranks and their loader workers
            driver.send_signal(signal_number)
            driver.wait(60)
        finally:
            driver.kill()
        wait_until(lambda pids=pids: not any(map(is_running, pids)), seconds=10)
        wait_until(lambda: ray.available_resources().get("CPU") == 2, seconds=10)
    assert notes("epochs") == [0, 1, 2, 2, 3]
    assert notes("told") == [1, 2, 1, 2, 3]  # each once to the killed driver, and once to the one that took over
    assert not list(scratch.rglob("checkpoint*"))
