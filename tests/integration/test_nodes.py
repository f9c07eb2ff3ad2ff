"""CPU ranks on a cluster of several raylets."""

import importlib
import json
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import ray
import torch
from ray import tune
from ray.cluster_utils import Cluster

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, run_on_ranks, with_devices
from lightning_tune_dp._cli.main import main
from tests.models import QUIET, Regression, assert_same_weights, build, from_every_rank, loader, trainer_for
from tests.searches import assert_no_errors, first_time, history, note, notes, search, wait_until, write_script

pytestmark = pytest.mark.usefixtures("no_cluster")


class OnlyRank0HasTheDisk(pl.plugins.TorchCheckpointIO):
    def load_checkpoint(self, *args, **kwargs):
        assert os.environ["RANK"] == "0"
        return super().load_checkpoint(*args, **kwargs)


@pytest.fixture
def nodes():
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False)
        workers = {node.node_id: node for node in (cluster.add_node(num_cpus=1) for _ in range(3))}
        ray.init(address=cluster.address)
        yield cluster, workers
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
def test_a_trial_that_loses_a_node_resumes_on_another_with_no_shared_disk(nodes, tmp_path):
    class Model(Regression):
        def on_train_epoch_start(self):
            seats = from_every_rank(
                [self.global_rank, self.local_rank, self.trainer.node_rank, ray.get_runtime_context().get_node_id()]
            )
            if self.global_rank == 0 and self.trainer.checkpoint_callback:
                note(tmp_path / "epochs", [self.current_epoch, seats])
            if self.global_rank == 1 and self.current_epoch == 2 and first_time(tmp_path / "doomed"):
                note(tmp_path / "to lose", seats[1][3])
                wait_until(lambda: False)

    def train(config):
        def trainer(**options):
            return pl.Trainer(
                strategy=TuneDDPStrategy(split_batches=True), plugins=[OnlyRank0HasTheDisk()], **QUIET | options
            )

        pl.tuner.Tuner(trainer()).lr_find(build(pl), loader(20_000, 7), num_training=3)
        fitting = trainer(max_epochs=4, callbacks=[TuneReportCallback()], enable_checkpointing=True)
        fitting.fit(build(pl, Model), loader(29, 7), loader(11, 3))
        note(tmp_path / "tested", fitting.test(dataloaders=loader(11, 3), ckpt_path="best", verbose=False))

    cluster, workers = nodes

    class Outage(tune.Callback):
        def __reduce__(self):
            return tune.Callback, ()  # Tune saves its callbacks, and this one holds the cluster

        def on_step_end(self, **info):
            if (lost := notes(tmp_path / "to lose")) and lost[0] in workers:
                cluster.remove_node(workers.pop(lost[0]), allow_graceful=False)

    results = search(with_devices(train, 1, num_nodes=2), failures=1, callbacks=[Outage()])
    assert_no_errors(results)
    epochs = notes(tmp_path / "epochs")
    assert [epoch for epoch, _ in epochs] == [0, 1, 2, 2, 3]
    assert all(
        [seat[:3] for seat in seats] == [[0, 0, 0], [1, 0, 1]] and seats[0][3] != seats[1][3] for _, seats in epochs
    )
    assert notes(tmp_path / "to lose")[0] not in [seat[3] for seat in epochs[-1][1]]
    assert [row["training_iteration"] for row in history(results[0])] == [1, 2, 3, 4]
    trainer_for(pl, None, max_epochs=4).fit(alone := build(pl), loader(29, 7))
    assert_same_weights(torch.load(Path(results[0].checkpoint.path, "checkpoint"))["state_dict"], alone)
    assert notes(tmp_path / "tested")[0][0]["test_loss"] == pytest.approx(results[0].metrics["val_loss"])

    # Outside a trial, the Trainer's own `num_nodes` counts.
    trainer_for(pl, 1, split=True, num_nodes=2, max_epochs=4).fit(together := build(pl), loader(29, 7))
    assert_same_weights(together, alone)
    with pytest.raises(ValueError, match=r"needs 9 nodes, but the Ray cluster has \d"):
        trainer_for(pl, 1, num_nodes=9).fit(build(pl), loader(29, 7))


@pytest.mark.slow
def test_the_ranks_of_another_node_share_one_copy_of_a_changed_variable(nodes, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script("import numpy as np\nTABLE = np.zeros(2**20)", "own_table.py")
    own = importlib.import_module("own_table")

    class Model(Regression):
        def on_train_start(self):
            lines = Path("/proc/self/maps").read_text().splitlines()
            self.seen = from_every_rank((own.TABLE[-1], {line.split()[4] for line in lines if "memfd:ranks" in line}))

    own.TABLE[-1] = 2
    try:
        trainer_for(pl, 2, num_nodes=2, max_epochs=1).fit(model := build(pl, Model), loader(8, 2))
    finally:
        del sys.modules["own_table"]
    values, files = zip(*model.seen, strict=True)
    assert values == (2, 2, 2, 2)
    assert set() != files[1] != files[2] == files[3] != set()


@pytest.mark.slow
def test_a_lost_node_that_ray_still_lists_is_passed_over(nodes):
    class Model(Regression):
        def on_train_start(self):
            self.nodes = from_every_rank(ray.get_runtime_context().get_node_id())

    cluster, workers = nodes
    *lost, spared = [node["NodeID"] for node in ray.nodes() if node["NodeID"] in workers]
    for node in lost:
        cluster.remove_node(workers[node], allow_graceful=False)
    trainer_for(pl, 1, num_nodes=2, max_epochs=1).fit(model := build(pl, Model), loader(8, 2))
    assert model.nodes == [cluster.head_node.node_id, spared]


@pytest.mark.slow
def test_a_cluster_that_can_grow_is_waited_for(tmp_path, caplog, monkeypatch):
    """With Ray's autoscaler, and its provider that starts raylets here. Its `AutoscalingCluster` runs `ray stop`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = {
        "cluster_name": "growing",
        "max_workers": 1,
        "provider": {
            "type": "fake_multinode",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": {"CPU": 2}, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }
    config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": [], "idle_timeout_minutes": 5}
    config |= {"worker_setup_commands": [], "worker_start_ray_commands": []}
    (tmp_path / "autoscaling.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=1,
            include_dashboard=False,
            gcs_server_port=port,
            no_monitor=False,
            autoscaling_config=str(tmp_path / "autoscaling.yaml"),
        )
        ray.init(address=cluster.address)
        with pytest.raises(ValueError, match="asks for 3 CPUs"):
            search(with_devices(lambda config: None, 3))
        results = search(with_devices(lambda config: {"ranks": run_on_ranks(torch.distributed.get_world_size)}, 2))
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        cluster.shutdown()
        for process in started:  # the cluster does not know the autoscaler's nodes
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert results[0].metrics["ranks"] == 2
    assert "Waiting for the cluster to grow. Each trial asks for 2 CPUs on a node" in caplog.text


@pytest.mark.slow
def test_gpus_that_torch_cannot_use_become_cpu_ranks(capfd):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPUs")
    ray.init(num_cpus=2, num_gpus=2, include_dashboard=False)

    def train(config):
        trainer = pl.Trainer(strategy="tune_ddp", max_epochs=1, callbacks=[TuneReportCallback()], **QUIET)
        trainer.fit(build(pl), loader(8, 2), loader(4, 2))

    results = search(tune.with_resources(train, {"gpu": 2}))
    assert results[0].metrics["ranks/cards"] == "127.0.0.1/cpu,127.0.0.1/cpu"
    cause = "finds no working NVIDIA driver or card" if torch.backends.cuda.is_built() else "was built without CUDA"
    assert re.search(rf"holds 2 GPUs, but torch .*{cause}. It runs 2 CPU ranks instead", capfd.readouterr().err)

    assert main(["check"]) == 1
    assert "FAILED  each rank has its own card" in (table := capfd.readouterr().out)
    assert "Install a CUDA build" in table
    assert "ok      split batches match one device" in table
