"""Which process touches which card. This file imports no Lightning, so that trials which need none start quickly."""

import importlib
import os
import sys
import time
from unittest import mock

import pytest
import ray
import torch
from ray import tune
from ray.cluster_utils import Cluster

from lightning_tune_dp import report, run_on_ranks, with_devices
from lightning_tune_dp._cli.main import main
from lightning_tune_dp._ranks import leader
from lightning_tune_dp._ranks.process.cards import survey
from lightning_tune_dp._ranks.process.layout import Device, Layout, Node
from tests.faults import close_the_sockets, die_unnoticed
from tests.models import Witness, build, from_every_rank, loader
from tests.searches import assert_no_errors, meet, note, notes, search, write_script
from tests.simulated import cards


def use_card(folder, ranks):
    total = torch.ones(1).cuda()
    torch.distributed.all_reduce(total)
    meet(folder, ranks)
    report({"total": total})
    return from_every_rank(os.getpid())


def test_four_trials_of_two_run_side_by_side_and_give_the_one_device_answer(cluster, tmp_path, caplog):
    from tests.simulated import scenarios

    def train(config):
        torch.zeros(1).cuda()
        note(tmp_path / "pids", pids := run_on_ranks(use_card, tmp_path / "met", 8))
        with mock.patch.object(scenarios, "KEPT", torch.full((1,), 3.0).cuda(), create=True):
            assert run_on_ranks(lambda: from_every_rank((scenarios.KEPT * torch.ones(1).cuda()).item())) == [3, 3]
        scenarios.ALL[config["number"]]()
        assert run_on_ranks(use_card, tmp_path / "met", 8) == pids
        if config["number"] == 1:
            scenarios.running_out_of_memory()

    results = search(with_devices(train, 2), {"number": tune.grid_search(list(range(4)))})
    assert_no_errors(results)
    trials = notes(tmp_path / "pids")
    pids = [pid for trial in trials for pid in trial]
    assert sorted(cards.one_card_each(pids)) == list(range(8))
    assert not cards.touched(os.getpid())
    assert {event["pid"] for event in cards.events("nccl", pids)} == set(pids)
    assert {"out of memory" in event["detail"] for event in cards.events("error", pids)} == {True}
    reported = {result.metrics["pid"]: result.metrics["ranks/cards"] for result in results}
    assert reported == {
        trial[0]: ",".join(f"127.0.0.1/gpu{card}" for card in cards.one_card_each(trial)) for trial in trials
    }
    assert "8 GPUs, 2 for each trial: 4 trials at a time." in caplog.text


@pytest.mark.slow
def test_a_large_variable_on_a_card_arrives_on_each_ranks_own_if_it_differs(cluster, tmp_path):
    source = "import torch\nTABLE = torch.zeros(2**21).cuda()\ndef imported(table=TABLE): return table"
    write_script(source, "table.py")

    def look(own):
        return from_every_rank((own.TABLE[-1].item(), own.TABLE.device.index, own.TABLE is own.imported()))

    def train(config):
        sys.path.insert(0, str(tmp_path))
        own = importlib.import_module("table")
        for value in (0, 2, 0):
            own.TABLE[-1] = value
            assert run_on_ranks(look, own) == [(value, 0, True), (value, 1, value == 0)]

    assert_no_errors(search(with_devices(train, 2)))


@pytest.mark.slow
def test_a_module_that_sets_a_mask_as_it_is_imported_moves_no_rank(cluster, tmp_path):
    source = "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = '6,7'\ntorch.cuda.current_device()"
    write_script(source, "masking.py")

    def train(config):
        sys.path.insert(0, str(tmp_path))
        importlib.import_module("masking")
        note(tmp_path / "pids", run_on_ranks(use_card, tmp_path / "met", 4))

    assert_no_errors(search(with_devices(train, 2), {"number": tune.grid_search([0, 1])}))
    assert len(set(cards.one_card_each(pid for trial in notes(tmp_path / "pids") for pid in trial))) == 4


@pytest.mark.slow
def test_files_and_a_default_device_mean_each_ranks_own_card(cluster, tmp_path):
    from tests.simulated import scenarios

    def train(config):
        fit_that_names_a_card = scenarios.habits_of_one_card(tmp_path / "scale.pt")
        assert len(set(cards.one_card_each(run_on_ranks(use_card, tmp_path / "met", 2)))) == 2
        with pytest.raises(RuntimeError, match="is the card of rank 0"):
            fit_that_names_a_card()

    assert_no_errors(search(with_devices(train, 2)))


@pytest.mark.slow
def test_the_check_passes(cluster, capfd):
    assert main(["check"]) == 0
    assert "All checks passed" in capfd.readouterr().out


def test_eight_trials_of_one_start_no_other_process(cluster, tmp_path):
    def train(config):
        note(tmp_path / "pids", run_on_ranks(use_card, tmp_path / "met", 8)[0])
        actors = ray._private.state.actors().values()
        return {
            "peers": sum(actor["ActorClassName"] == "FollowerActor" and actor["State"] != "DEAD" for actor in actors)
        }

    results = search(with_devices(train, 1), num_samples=8)
    assert_no_errors(results)
    assert sorted(cards.one_card_each(notes(tmp_path / "pids"))) == list(range(8))
    assert {result.metrics["peers"] for result in results} == {0}


def test_aborting_the_group_frees_rank_0_from_a_dead_peer(cluster, tmp_path):
    def function():
        torch.distributed.all_reduce(torch.ones(1).cuda())
        if torch.distributed.get_rank() == 1:
            die_unnoticed(tmp_path / "death")
        torch.distributed.all_reduce(torch.ones(1).cuda())

    def abort_as_nccl_does(group):
        note(tmp_path / "aborted", time.time())
        close_the_sockets(tmp_path / "death")

    def train(config):
        torch.distributed.ProcessGroup.abort = abort_as_nccl_does
        with pytest.raises(RuntimeError, match=r"process of rank 1 \(node 127.0.0.1, gpu\d, pid \d+\) died"):
            run_on_ranks(function)
        note(tmp_path / "freed", time.time())
        note(tmp_path / "pids", run_on_ranks(use_card, tmp_path / "met", 2))

    try:
        assert_no_errors(search(with_devices(train, 2)))
    finally:
        close_the_sockets("death")
    assert notes("death")[0]["time"] < notes("aborted")[0] < notes("freed")[0]
    assert len(set(cards.one_card_each(notes("pids")[0]))) == 2


def test_a_trial_that_holds_no_gpu_touches_none(cluster):
    def train(config):
        import lightning.pytorch as pl

        from lightning_tune_dp import TuneDDPStrategy

        assert torch.cuda.device_count() == 8
        with pytest.raises(ValueError, match=r"`accelerator='gpu'`, but this trial reserved no GPU"):
            pl.Trainer(strategy=TuneDDPStrategy(), accelerator="gpu")
        with pytest.raises(ValueError, match=r"`devices=3` needs 3 CPUs, but this trial reserved 2"):
            pl.Trainer(strategy=TuneDDPStrategy(), devices=3)
        trainer = pl.Trainer(strategy=TuneDDPStrategy(), devices=2, precision="16-mixed", max_epochs=1, barebones=True)
        trainer.fit(model := build(pl, Witness), loader(8, 2, pin_memory=True))
        return {"pids": model.pids, "precision": trainer.precision}

    results = search(tune.with_resources(train, {"cpu": 2}))
    assert_no_errors(results)
    assert [cards.touched(pid) for pid in results[0].metrics["pids"]] == [set(), set()]
    assert results[0].metrics["precision"] == "bf16-mixed"


@pytest.mark.parametrize("by_uuid", [False, True])
def test_ray_started_under_a_mask_and_a_plain_reservation(no_cluster, monkeypatch, tmp_path, by_uuid):
    mask = [survey()[card].uuid if by_uuid else str(card) for card in (6, 3, 7, 1)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(mask))
    ray.init(num_cpus=4, include_dashboard=False)

    def train(config):
        torch.zeros(1).cuda()
        note(tmp_path / "pids", run_on_ranks(use_card, tmp_path / "met", 4))

    trainable = with_devices(train, 2) if by_uuid else tune.with_resources(train, {"gpu": 2})
    assert_no_errors(search(trainable, num_samples=2))
    assert sorted(cards.one_card_each([pid for trial in notes(tmp_path / "pids") for pid in trial])) == [1, 3, 6, 7]


@pytest.mark.slow
def test_two_nodes_of_the_wanted_kind(no_cluster, monkeypatch, tmp_path):
    def describe():
        pids = use_card(tmp_path / "met", 4)
        names = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
        return pids, from_every_rank([*map(os.environ.get, names), ray.get_runtime_context().get_node_id()])

    nodes = Cluster()
    try:
        for mask, resources in (
            ("0,1", {}),
            ("5,2", {"accelerator_type:BIG": 1}),
            ("4,7", {"accelerator_type:BIG": 1}),
        ):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
            nodes.add_node(num_cpus=2, num_gpus=2, resources=resources, include_dashboard=False)
        ray.init(address=nodes.address)
        trainable = with_devices(
            lambda config: note(tmp_path / "seen", run_on_ranks(describe)), 2, num_nodes=2, accelerator_type="BIG"
        )
        assert_no_errors(search(trainable))
        with pytest.raises(ValueError, match=r"3 nodes with 2 devices each, but the cluster has 2 such nodes"):
            search(with_devices(lambda config: None, 2, num_nodes=3, accelerator_type="BIG"))
    finally:
        ray.shutdown()
        nodes.shutdown()
    pids, ranks = notes(tmp_path / "seen")[0]
    assert [rank[:5] for rank in ranks] == [[str(n), str(n % 2), str(n // 2), "4", "2"] for n in range(4)]
    assert ranks[0][5:] == ranks[1][5:] != ranks[2][5:] == ranks[3][5:]
    assert cards.one_card_each(pids) == [int(rank[5].split(",")[int(rank[1])]) for rank in ranks]
    assert sorted(cards.one_card_each(pids)) == [2, 4, 5, 7]


def test_a_rank_can_have_a_mask_of_its_own_and_gets_the_masks_for_amd_cards(cluster):
    def describe(contents):
        torch.distributed.all_reduce(torch.ones(1).cuda())
        return from_every_rank((os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["ROCR_VISIBLE_DEVICES"]))

    def train(config):
        os.environ["ROCR_VISIBLE_DEVICES"] = "4,2"
        other = "5" if os.environ["CUDA_VISIBLE_DEVICES"] != "5" else "6"
        ranks = leader.run(describe, {}, Layout((Node((Device(0), Device(0, mask=other))),)))
        return {"ranks": ranks}

    assert_no_errors(results := search(with_devices(train, 1)))
    pids, masks, for_amd = zip(*results[0].metrics["ranks"], strict=True)
    assert cards.one_card_each(pids) == list(map(int, masks))
    assert for_amd == ("4,2", "4,2")


def test_pieces_on_two_cards(cluster, tmp_path):
    from tests.simulated import scenarios

    def train(config):
        scenarios.a_batch_16_times_too_large()
        note(tmp_path / "pids", run_on_ranks(lambda: from_every_rank(os.getpid())))

    assert_no_errors(search(with_devices(train, 2)))
    assert any("out of memory" in event["detail"] for event in cards.events("error", notes(tmp_path / "pids")[0][1:]))
