"""The strategy outside any trial: the caller keeps a one-process program."""

import copy
import gc
import importlib
import importlib.util
import os
import pickle
import sys
import threading
from datetime import timedelta
from pathlib import Path

import cloudpickle
import lightning.pytorch
import numpy as np
import psutil
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, run_on_ranks
from tests.models import Regression, Witness, assert_same_weights, build, from_every_rank, loader, rows, trainer_for
from tests.one_device import needs_sharding
from tests.searches import threads_of_process_groups, write_script

pytestmark = pytest.mark.usefixtures("cluster")
PL = lightning.pytorch


def test_every_entry_point_in_any_order_on_the_same_ranks(pl):
    class Model(Witness):
        def setup(self, stage):
            self.ranks = from_every_rank(os.getpid())

    model, trainer, seen = build(pl, Model), trainer_for(pl, 2, callbacks=[TuneReportCallback()]), set()
    for method in ("predict", "test", "fit", "validate", "fit", "predict", "test"):
        trainer.fit_loop.max_epochs += method == "fit"
        getattr(trainer, method)(model, loader(9, 2))
        seen.add(tuple(model.ranks))
    assert len(seen) == 1
    assert model.ranks[0] == os.getpid() != model.ranks[1]
    assert trainer.current_epoch == 5


def test_afterwards_the_caller_holds_everything(pl, tmp_path):
    model, trainer = build(pl, Witness), trainer_for(pl, 2)
    attributes = set(vars(model))
    trainer.fit(model, data := loader(9, 2), loader(5, 2))
    torch.testing.assert_close(list(model.parameters()), model.weights[1], rtol=0, atol=0)
    assert trainer.optimizers[0].state[model.net[0].weight]["step"] == 9
    assert {"train_loss", "val_loss"} <= set(trainer.callback_metrics)
    assert trainer.train_dataloader is data
    assert not any(callable(vars(model)[name]) for name in set(vars(model)) - attributes)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert_same_weights(type(model).load_from_checkpoint(tmp_path / "saved.ckpt"), model, tolerance=0)
    assert trainer.log_dir == str(tmp_path)
    assert torchmetrics.SumMetric()(3) == 3
    assert not torch.distributed.is_initialized()


def test_one_instance_serves_any_number_of_trainers():
    strategy = TuneDDPStrategy(split_batches=True, timeout=timedelta(minutes=2))
    size = len(pickle.dumps(strategy))
    setups = [(PL, 2), (pytorch_lightning, 3), (pytorch_lightning, 1), (PL, 2)]
    trainers = [trainer_for(pl, ranks, strategy=strategy) for pl, ranks in setups]
    for (pl, ranks), trainer in zip(setups, trainers, strict=True):
        trainer.fit(model := build(pl, Witness), loader(9, 6))
        assert len(set(model.pids)) == ranks == trainer.world_size
        assert isinstance(trainer.strategy, TuneDDPStrategy)
        assert isinstance(trainer.strategy, pl.strategies.DDPStrategy)
    assert len(pickle.dumps(strategy)) == size
    assert repr(copy.deepcopy(strategy)) == repr(strategy)


@pytest.mark.parametrize(
    "name", ["tune_ddp", "tune_ddp_split_batches", pytest.param("tune_fsdp", marks=needs_sharding)]
)
def test_registered_names(pl, name):
    trainer_for(pl, 2, strategy=name, max_epochs=1).fit(model := build(pl, Witness), loader(9, 4))
    assert list(map(len, model.slices[0])) == [2, 2]


def test_sharding_over_cpu_ranks_is_refused_where_torch_cannot(monkeypatch):
    monkeypatch.setattr("lightning_tune_dp._lightning.strategies.sharding.WORKS_ON_THE_CPU", False)
    with pytest.raises(RuntimeError, match="can shard a model over GPUs only"):
        trainer_for(PL, 2, strategy="tune_fsdp").fit(build(PL), loader(4, 2))


def test_a_subclass_keeps_its_behaviour(pl):
    class Counting(TuneDDPStrategy):
        def __init__(self, start):
            super().__init__(split_batches=True)
            self.count = start

        def training_step(self, *args):
            self.count += 1
            return super().training_step(*args)

    trainer = trainer_for(pl, 2, strategy=Counting(10))
    trainer.fit(build(pl), loader(8, 4))
    assert trainer.strategy.count == 10 + 6 + 3 * 6  # the steps 1 to 5 are rehearsed, and the first twice


def test_loggers_and_progress_bars_act_once(pl, tmp_path, capfd):
    loggers = [pl.loggers.CSVLogger(tmp_path, "csv"), pl.loggers.TensorBoardLogger(tmp_path, "board")]

    class Model(Regression):
        def on_train_end(self):
            self.bars = from_every_rank(self.trainer.progress_bar_callback.is_enabled)

    options = {"logger": loggers, "log_every_n_steps": 1, "enable_progress_bar": True, "enable_checkpointing": True}
    trainer = trainer_for(pl, 2, **options)
    trainer.fit(model := build(pl, Model), loader(8, 2), loader(5, 2))
    assert model.bars == [True, False]
    assert [path.name for path in tmp_path.glob("*/version_*")] == ["version_0"] * 2
    assert len(list(tmp_path.rglob("events.out.*"))) == len(list(tmp_path.rglob("*.ckpt"))) == 1
    assert len((tmp_path / "csv/version_0/metrics.csv").read_text().splitlines()) == 1 + 6 + 3 + 3


def test_mixed_precision(pl):
    class Model(Witness):
        def __init__(self):
            super().__init__()
            self.float()

        def forward(self, x):
            output = self.net(x.float())
            assert output.dtype == torch.bfloat16
            return output

    trainer_for(pl, 2, precision="bf16-mixed").fit(model := build(pl, Model), loader(9, 2), loader(5, 2))
    torch.testing.assert_close(*model.weights, rtol=0, atol=0)


OLD_COMPILER = pytest.mark.skipif(torch.__version__ < "2.7", reason="it fails on `self.log`, on one device too")


@pytest.mark.parametrize("part", [pytest.param("model", marks=OLD_COMPILER), "layer", "function"])
def test_torch_compile(part):
    class Model(Regression):
        def forward(self, x):
            assert torch.compiler.is_compiling() or part != "model" or self.training  # a compiled loss trains eagerly
            return self.activation(self.net(x))

        def training_step(self, batch, batch_idx):
            return self.loss(batch)  # Lightning's `self.log` does not compile here, on one device either

    def fitted(ranks):
        model = build(PL, Model)
        model.activation = torch.compile(lambda x: x.tanh(), backend="eager") if part == "function" else nn.Tanh()
        if part == "layer":
            model.net = torch.compile(model.net, backend="eager")
        compiled = torch.compile(model, backend="eager") if part == "model" else model
        trainer = trainer_for(PL, ranks, split=True)
        trainer.fit(compiled, loader(8, 4), loader(4, 2))
        trainer.test(compiled, loader(4, 2), verbose=False)
        return model

    assert_same_weights(fitted(2), fitted(None))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="has only the older switch, which the next test covers")
def test_ranks_follow_the_callers_settings(tmp_path, monkeypatch):
    def look():
        settings = (os.getcwd(), os.environ.get("A_SETTING"), torch.get_default_dtype())
        return from_every_rank(
            (*settings, torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision)
        )

    before = run_on_ranks(look, devices=2)
    with monkeypatch.context() as patch:
        patch.setenv("A_SETTING", "on")
        patch.chdir(tmp_path.parent)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        try:
            assert run_on_ranks(look, devices=2) == [(str(tmp_path.parent), "on", torch.float64, True, "tf32")] * 2
        finally:
            torch.set_default_dtype(torch.float32)
            torch.use_deterministic_algorithms(False)
            torch.backends.cuda.matmul.fp32_precision = before[0][-1]
    assert run_on_ranks(look, devices=2) == before == [before[0]] * 2


OWN_MODULE = """
import threading, numpy as np, torch
SCALE, MISSING, OPTIONS, ACTIVATION = 1, object(), {"shift": 0}, torch.relu
ALIAS, SHARED, LOCK, LARGE = OPTIONS, [], threading.Lock(), np.zeros(2**20)
class Config:
    rate = 1
def seen(held, given=MISSING):
    from imported_late import DEPTH
    same = [given is MISSING, ALIAS is OPTIONS, held is SHARED]
    return [SCALE, OPTIONS["shift"], Config.rate, DEPTH, ACTIVATION.__name__, *same], LARGE[0]
"""


def test_ranks_see_what_was_set_in_the_users_modules(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script(OWN_MODULE, "set_by_the_caller.py")
    write_script("DEPTH = 0", "imported_late.py")
    write_script("import os\nopen(f'imported by {os.getpid()}', 'w').close()", "only_the_caller_needs.py")
    own, late, unneeded = map(importlib.import_module, ("set_by_the_caller", "imported_late", "only_the_caller_needs"))
    for value in (2, 3):
        own.SCALE = own.OPTIONS["shift"] = own.Config.rate = own.LARGE[0] = late.DEPTH = value
        own.ACTIVATION, held = torch.tanh, own.SHARED
        unneeded.held = held
        seen = run_on_ranks(lambda held=held: from_every_rank(own.seen(held)), devices=2)
        expected = [value] * 4 + ["tanh", True, True, True]
        assert seen == [(expected, value)] * 2
    assert len(list(Path().glob("imported by *"))) == 1


WITH_LAMBDAS = """
import math
SCALE = 1
LOSSES = {"scaled": lambda: SCALE}
def shifted(by): return lambda: math.floor(SCALE + by)
def set_scale(value):
    global SCALE
    SCALE = value
"""


def test_a_modules_lambda_that_is_held_elsewhere_sees_what_a_rank_sets(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script(WITH_LAMBDAS, "with_lambdas.py")
    own = importlib.import_module("with_lambdas")
    own.SCALE, held = 2, [own.LOSSES["scaled"], own.shifted(10)]

    def look():
        before = [each() for each in held]
        own.set_scale(3)
        return from_every_rank(before + [each() for each in held])

    assert run_on_ranks(look, devices=2) == [[2, 12, 3, 13]] * 2


def test_a_closure_in_another_modules_variable_sees_what_a_rank_sets(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script(WITH_LAMBDAS, "with_closures.py")
    write_script("LOSS = None", "holding.py")
    own, holding = map(importlib.import_module, ("with_closures", "holding"))
    holding.LOSS = own.shifted(10)
    assert run_on_ranks(lambda: from_every_rank(own.set_scale(3) or holding.LOSS()), devices=2) == [13, 13]


def test_a_module_that_goes_by_value_has_its_classes_once(monkeypatch, request):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script("class Own: pass\ndef is_own(value): return isinstance(value, Own)", "by_value.py")
    cloudpickle.register_pickle_by_value(own := importlib.import_module("by_value"))
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(own))
    value, is_own = own.Own(), own.is_own
    assert run_on_ranks(lambda: from_every_rank(is_own(value)), devices=2) == [True, True]


@pytest.mark.parametrize("name", ["on_no_path", "a_folder"])
def test_a_lambda_takes_its_variables_along_if_its_module_cannot_be_imported(monkeypatch, name):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("a_folder").mkdir()
    spec = importlib.util.spec_from_file_location(name, write_script(WITH_LAMBDAS, "elsewhere.py"))
    monkeypatch.setitem(sys.modules, spec.name, own := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(own)
    own.SCALE, held = 2, own.shifted(10)
    assert run_on_ranks(lambda: from_every_rank(held()), devices=2) == [12, 12]


LARGE_MODULE = """
import numpy as np, pandas as pd, torch
ARRAY, TENSOR, FRAME = np.zeros(2**20), torch.zeros(2**21), pd.DataFrame({"a": np.zeros(2**20)})
WORDS, ROWS = {str(number): 0 for number in range(20_000)}, [0] * 20_000
def seen():
    return [float(each) for each in (ARRAY[-1], TENSOR[-1], FRAME.a.iloc[-1], WORDS["7"], ROWS[-1])]
"""


def test_large_variables_arrive_if_they_differ_and_ranks_share_them(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script(LARGE_MODULE, "large_variables.py")
    own = importlib.import_module("large_variables")

    def look():
        shared = sum(entry.size for entry in psutil.Process().memory_maps() if "memfd:ranks" in entry.path)
        return from_every_rank((own.seen(), shared // 2**23, own.ARRAY.flags.owndata))[1:]

    try:
        for value, files, is_own in ((0, 0, True), (2, 3, False), (0, 0, True)):
            own.ARRAY[-1] = own.TENSOR[-1] = own.FRAME.iloc[-1, 0] = own.WORDS["7"] = own.ROWS[-1] = value
            assert run_on_ranks(look, devices=3) == [([value] * 5, files, is_own)] * 2
    finally:
        del sys.modules["large_variables"]


def test_a_module_that_each_rank_imports_keeps_its_rank(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_script("import os\nRANK, SCALE = os.environ['RANK'], 1", "for_torchrun.py")

    def function():
        import for_torchrun

        return from_every_rank((for_torchrun.RANK, for_torchrun.SCALE))

    assert run_on_ranks(function, devices=2) == [("0", 1), ("1", 1)]
    module = importlib.import_module("for_torchrun")
    module.SCALE = 2
    assert run_on_ranks(lambda _: function(), module, devices=2) == [("0", 2), ("1", 2)]


def test_ranks_read_truncated_images_if_the_script_does(monkeypatch):
    def look():
        return from_every_rank(importlib.import_module("PIL.ImageFile").LOAD_TRUNCATED_IMAGES)

    for value in (True, False):
        monkeypatch.setattr(pytest.importorskip("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", value)
        assert run_on_ranks(look, devices=2) == [value] * 2


def test_ranks_follow_the_older_switch_for_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        assert run_on_ranks(lambda: from_every_rank(torch.get_float32_matmul_precision()), devices=2) == ["medium"] * 2
    finally:
        torch.set_float32_matmul_precision("highest")


def test_large_data_is_shared_and_a_write_stays_private():
    def write(tensor, view, array):
        rank = torch.distributed.get_rank()
        tensor[0] += rank
        array[0] += rank
        torch.distributed.barrier()
        mapped = any("memfd:ranks" in entry.path for entry in psutil.Process().memory_maps())
        return from_every_rank((view[0].item(), array[0], mapped))

    tensor = torch.zeros(100_000)
    outcome = run_on_ranks(write, tensor, tensor[:2], np.zeros(100_000), devices=3)
    assert outcome == [(0, 0, False), (1, 1, True), (2, 2, True)]
    assert run_on_ranks(write, torch.zeros(2), torch.zeros(2), np.zeros(2), devices=3)[1][2] is False  # let go again


def test_a_used_trainer_does_not_send_its_old_data():
    class Unsendable(torch.utils.data.Subset):
        sendable = True

        def __getstate__(self):
            assert self.sendable
            return vars(self)

    model, trainer, data = build(PL), trainer_for(PL, 2), Unsendable(rows(8), range(8))
    trainer.fit(model, DataLoader(data, batch_size=2))
    data.sendable = False
    assert len(trainer.predict(model, loader(8, 2))) == 4


def test_a_call_leaves_no_thread_file_or_port_and_listens_on_loopback_only():
    class Model(Regression):
        def on_train_end(self):
            listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
            self.addresses = from_every_rank(listening)

    def held():
        process = psutil.Process()
        files = {Path(f"/proc/self/fd/{name}").resolve() for name in os.listdir("/proc/self/fd")}
        listening = {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
        ours = threads_of_process_groups()
        return {path for path in files if "memfd" in str(path)}, listening, ours, threading.active_count()

    trainer_for(PL, 2).fit(build(PL), loader(8, 2))
    gc.collect()  # tracebacks of earlier tests' errors may still hold their groups
    before = held()
    assert before[2] == []
    trainer_for(PL, 2).fit(model := build(PL, Model), loader(20_000, 10_000))
    assert held() == before
    assert len(model.addresses[0]) >= len(before[1]) + 1  # gloo
    assert {address.removeprefix("::ffff:") for rank in model.addresses for address in rank} == {"127.0.0.1"}


def test_one_line_says_what_runs_where(caplog):
    trainer_for(PL, 2, split=True).fit(build(PL), loader(9, 5))
    lines = [record.message for record in caplog.records if record.name == "lightning_tune_dp"]
    assert lines == [
        "DDP, 2 ranks over gloo: rank 0 on cpu, rank 1 on cpu of 127.0.0.1; "
        "batch 2 or 3 for each rank, 5 for each step.",
        "Dividing the whole step, since a test run on a few samples gave the same result in parts as in one batch.",
    ]
