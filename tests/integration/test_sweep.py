"""`lightning-tune-dp sweep` on scripts that know nothing of it."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import optuna
import psutil
import pytest
import ray
import torch
from matplotlib.image import imread

from lightning_tune_dp._cli.main import main
from tests import scripts
from tests.scripts import by_hand, notes, states, sweep, trials, write
from tests.searches import DEADLINE, wait_until

pytestmark = pytest.mark.usefixtures("cluster")


def assert_scores_as_by_hand(number):
    assert states() == ["COMPLETE"] * number
    for trial in trials():
        assert trial.value == pytest.approx(by_hand("--lr", trial.params.get("lr", 0.1)), rel=1e-5)


def test_a_script_is_searched_on_two_ranks(capfd, caplog):
    write(
        """
        trainer = fit(devices=1, strategy="ddp", accelerator="gpu", logger=pl.loggers.CSVLogger("logs"))
        trainer.test(dataloaders=loader(), ckpt_path="best")
        note(ranks=trainer.world_size, name=__name__, folder=os.getcwd(), path=sys.path[0])
        sys.exit(0)
        """,
        "code/train.py",
    )
    command = ["--trials", "3", "--seed", "1", "code/train.py", "--lr", "loguniform(0.01, 0.3)", "--kind", "$(a) b"]
    assert sweep(*command, devices=2) == 0
    printed = capfd.readouterr().out
    assert_scores_as_by_hand(3)
    facts = {"ranks": 2, "name": "__main__", "folder": os.getcwd(), "path": os.path.abspath("code"), "kind": "$(a) b"}
    assert notes() == [facts | {"pid": notes()[0]["pid"]}] * 3
    assert caplog.text.count("The script's devices=1, strategy='ddp', accelerator='gpu' is overridden") == 1
    assert re.findall(r"^Trial (\d): val_loss", printed, re.MULTILINE) == ["0", "1", "2"]

    best = min(trials(), key=lambda each: each.value)
    typed = shlex.split(re.search(r"To repeat the best:\n(.*)", printed)[1])
    assert (typed[:3], float(typed[3]), typed[4:]) == (["python", *command[4:6]], best.params["lr"], command[-2:])
    checkpoint = Path(re.search(r"Its checkpoint:\n\s*(.*)", printed)[1])
    assert checkpoint.is_relative_to(Path(f"sweep/trial_{best.number}/logs").absolute())
    assert torch.load(checkpoint)["epoch"] == 1
    assert scripts.scores_in(Path(f"sweep/trial_{best.number}/output.log").read_text()) == [best.value]
    assert not Path("logs").exists()
    assert imread("sweep/scores.png").std() > 0
    assert main(["timeline", "sweep"]) == 0

    assert sweep(*command, devices=2) == 0
    assert len(notes()) == 3


@pytest.mark.slow
def test_a_trial_leaves_nothing_to_the_next_on_any_rank():
    Path("package/parts").mkdir(parents=True)
    Path("package/parts/settings.py").write_text(
        "import sys\nfrom omegaconf import OmegaConf\n"
        "OmegaConf.register_new_resolver('twice', lambda x: 2 * x)\n"
        "RUNS = []\ndef scaled(loss, by=float(sys.argv[2]) / 0.1):\n    return loss * by\n"
    )
    write(
        """
        import atexit, logging, multiprocessing, signal
        from package.parts import settings

        class Scaled(Model):
            def training_step(self, batch):
                return settings.scaled(self.loss(batch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        signal.signal(signal.SIGUSR1, print)
        assert not [each for each in torch.serialization.get_safe_globals() if "Scaled" in str(each)]
        torch.serialization.add_safe_globals([Scaled])
        found = [
            len(settings.RUNS), os.environ.get("LEFT"), str(torch.get_default_dtype()), torch.is_grad_enabled(),
            len(logging.getLogger("own").handlers), multiprocessing.get_start_method(allow_none=True),
        ]
        atexit.register(lambda folder=os.getcwd(): (os.chdir(folder), note(found=found), os.chdir("/")))
        fit(Scaled())
        settings.RUNS.append(1)
        os.environ["LEFT"] = "1"
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        logging.getLogger("own").addHandler(logging.StreamHandler())
        multiprocessing.set_start_method("spawn", force=True)
        """,
        "package/train.py",
        "pytorch_lightning",
    )
    assert sweep("-m", "package.train", "--lr", "choice(0.05, 0.1, 0.2)", devices=2) == 0
    assert_scores_as_by_hand(3)
    assert sorted(each.params["lr"] for each in trials()) == [0.05, 0.1, 0.2]
    assert notes() == [notes()[0]] * 3
    assert notes()[0]["found"][:5] == [0, None, "torch.float32", True, 0]


@pytest.mark.slow
def test_a_change_to_a_library_reaches_no_other_trial_and_no_rank_misses_it(caplog):
    write("if args.kind == 'patched':\n    torch.nn.functional.mse_loss = torch.nn.functional.l1_loss\nfit()")
    assert sweep("--seed", "1", "train.py", "--kind", "choice(patched, plain)", devices=2) == 0
    patched, plain = trials()
    assert patched.params["kind"] == "patched"
    assert plain.value == pytest.approx(by_hand(), rel=1e-5)
    other = "Model.loss = lambda self, b: torch.nn.functional.l1_loss(self.net(b[0]), b[1])\nfit(logger=False)"
    assert patched.value == pytest.approx(by_hand(rest=other), rel=1e-5)
    assert "changes `torch.nn.functional.mse_loss` in a library" in caplog.text


@pytest.mark.slow
def test_what_can_be_done_once_in_a_process_gets_new_ones():
    write("torch.set_num_interop_threads(1)\nfit()\nnote()")
    assert sweep("train.py", "--lr", "choice(0.1, 0.2)") == 0
    assert_scores_as_by_hand(2)
    assert len({each["pid"] for each in notes()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["'best.ckpt' * os.path.exists('saved/best.ckpt')", "os.listdir('saved')[0]"])
def test_a_script_that_reads_its_checkpoint_by_name_gets_its_own(name):
    write(
        f"""
        trainer = fit(callbacks=[pl.callbacks.ModelCheckpoint("saved", "best")])
        trainer.validate(Model.load_from_checkpoint(os.path.join("saved", {name})), loader())
        """
    )
    assert sweep("train.py", "--lr", "choice(0.05, 0.1, 0.2)", at_once=2) == 0
    assert_scores_as_by_hand(3)
    for trial in trials():
        assert Path(trial.user_attrs["checkpoint"]).parent == Path(f"sweep/trial_{trial.number}/saved").absolute()
        assert (
            torch.load(trial.user_attrs["checkpoint"])["optimizer_states"][0]["param_groups"][0]["lr"]
            == trial.params["lr"]
        )


@pytest.mark.slow
def test_an_old_checkpoint_scores_no_trial(capfd):
    rest = "fit(callbacks=[pl.callbacks.ModelCheckpoint('saved', 'best')], logger=False).validate(\n"
    rest += "    Model.load_from_checkpoint('saved/best.ckpt'), loader(), verbose=False)"
    by_hand(rest=rest)
    assert sweep("--trials", "1", write(rest), "--lr", "0.3") == 1
    assert "which was there before this trial" in capfd.readouterr().err
    assert os.listdir("saved") == ["best.ckpt"]


@pytest.mark.slow
def test_no_trial_finds_a_killed_ones_checkpoint_and_the_users_own_stays():
    by_hand(rest="fit(logger=False, callbacks=[pl.callbacks.ModelCheckpoint('.', 'given')])")
    write(
        """
        assert not os.path.exists("final.ckpt")
        pl.Trainer(callbacks=[pl.callbacks.ModelCheckpoint(".", "given")]).validate(Model(), loader(), "given.ckpt")
        fit().save_checkpoint("final.ckpt")
        if args.kind == "killed":
            os.kill(os.getpid(), 9)
        """
    )
    assert sweep("--seed", "1", "train.py", "--kind", "choice(killed, fine)") == 0
    assert states() == ["FAIL", "COMPLETE"]
    kept = {str(each) for pattern in ("*.ckpt", "sweep/*/*.ckpt") for each in Path().glob(pattern)}
    assert kept == {"given.ckpt", "sweep/trial_0/final.ckpt", "sweep/trial_1/final.ckpt"}


CACHED = """
import glob, time

def meet(place):
    os.makedirs(f"{place}/{args.kind}", exist_ok=True)
    while len(os.listdir(place)) < 2:
        time.sleep(0.05)

class Caching(Model):
    def setup(self, stage):
        self.shards = len([torch.load(each) for each in sorted(glob.glob("cache/*"))])

    def validation_step(self, batch):
        self.log("val_loss", float(self.shards))
"""


@pytest.mark.slow
def test_a_trial_waits_for_the_data_that_its_neighbour_is_preparing():
    rest = """
class Preparing(Caching):
    def prepare_data(self):
        if not os.path.isdir("cache"):
            os.makedirs("cache", exist_ok=True)
            time.sleep(2)
            for shard in range(4):
                torch.save(torch.ones(1), f"cache/{shard}")

meet("met")
fit(Preparing())
"""
    assert sweep(write(CACHED + rest), "--kind", "choice(a, b)", at_once=2) == 0
    assert [each.value for each in trials()] == [4, 4]


@pytest.mark.slow
def test_trials_that_clash_in_a_cache_leave_no_half_of_it():
    rest = """
if not glob.glob("cache/*"):
    os.makedirs("cache", exist_ok=True)
    meet("begun")
    for shard in range(4):
        torch.save(torch.ones(1), f"cache/{shard}")
        meet(f"written {shard}" if shard == 0 else "begun")
        torch.load("cache/0")
fit(Caching())
"""
    assert sweep(write(CACHED + rest), "--kind", "choice(a, b)", at_once=2) == 0
    assert [each.value for each in trials()] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "logger", "path", "devices"),
    [
        ("saved", "False", "last", 1),
        ("saved", "False", "saved/last.ckpt", 2),
        (None, "False", "last", 1),
        (None, "pl.loggers.CSVLogger('.', version=0)", "last", 1),
        (None, "pl.loggers.CSVLogger('.')", "last", 1),
    ],
    ids=["last", "by name", "no logger", "a fixed version", "a new version"],
)
def test_every_trial_goes_on_from_an_earlier_run_as_the_script_would(folder, logger, path, devices):
    def script(epochs, path):
        return f"""
        keep = pl.callbacks.ModelCheckpoint({folder!r}, monitor="val_loss", mode="max", save_last=True)
        trainer = pl.Trainer(max_epochs={epochs}, callbacks=[keep], logger={logger}, devices=1, accelerator="cpu")
        trainer.fit(Model(), loader(), loader(), ckpt_path={path!r})
        print("val_loss", trainer.validate(Model(), loader(), "best")[0]["val_loss"])
        """

    earlier = by_hand("--lr", 0.02, rest=script(2, None))  # the highest loss is that of its first epoch
    before = {each: each.read_bytes() for each in Path().rglob("*.ckpt")}
    assert sweep(write(script(4, path)), "--kind", "choice(a, b)", devices=devices) == 0
    assert {each: each.read_bytes() for each in before} == before
    expected = by_hand(rest=script(4, path))
    assert (expected == earlier) == (logger != "pl.loggers.CSVLogger('.')")
    assert [each.value for each in trials()] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (
            "from absl import flags\nflags.DEFINE_float('factor', 1, '')\nflags.FLAGS(['train'])\n"
            "flags.FLAGS.factor *= args.lr\nargs.lr = flags.FLAGS.factor\nfit()",
            "absl.flags.FLAGS",
        ),
        (
            "import joblib\nos.environ['LR'] = str(args.lr)\n"
            "(args.lr,) = map(float, joblib.Parallel(2)([joblib.delayed(os.getenv)('LR')]))\nfit()",
            "leaves a process running",
        ),
    ],
    ids=["absl", "joblib"],
)
def test_flags_and_helper_processes_reach_no_other_trial(rest, cause, caplog):
    assert sweep(write(rest), "--lr", "choice(0.1, 0.2)") == 0
    assert_scores_as_by_hand(2)
    assert cause in caplog.text


@pytest.mark.slow
def test_a_script_finds_pools_an_event_loop_and_pyplot_as_in_a_process_of_its_own():
    write(
        """
        import asyncio, multiprocessing, signal
        from matplotlib import pyplot

        for _ in range(10):
            with multiprocessing.Pool(2) as pool:
                handler = pool.apply(signal.getsignal, [signal.SIGTERM])
        asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
        pyplot.plot([0, 1])
        note(handler=handler, lines=len(pyplot.gca().lines))
        pl.Trainer().validate(Model(), DataLoader(loader().dataset, 24, num_workers=1, persistent_workers=True))
        """
    )
    assert sweep("train.py", "--lr", "choice(0.1, 0.2)") == 0
    assert notes() == [{"handler": signal.SIG_DFL, "lines": 1, "pid": notes()[0]["pid"], "kind": ""}] * 2


@pytest.mark.slow
def test_a_loaders_worker_reads_no_neighbours_file():
    write(
        """
        import time

        class Scaled(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x, y * float(open("scale").read())

        with open("scale", "w") as file:
            file.write(args.kind)
        os.makedirs(f"met/{args.kind}", exist_ok=True)
        while len(os.listdir("met")) < 2:
            time.sleep(0.05)
        pl.Trainer().validate(Model(), DataLoader(Scaled(*loader().dataset.tensors), 24, num_workers=1))
        """
    )
    assert sweep("train.py", "--kind", "choice(0, 1)", at_once=2) == 0
    rest = "x, y = loader().dataset.tensors\nprint('val_loss', Model().loss((x, y * int(args.kind))).item())"
    for trial in trials():
        assert trial.value == pytest.approx(by_hand("--kind", trial.params["kind"], rest=rest), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_script_for_several_devices_keeps_its_whole_batch(devices):
    write("fit(batch=4 if args.kind == '2' else 2, devices=int(args.kind), strategy='ddp')")
    assert sweep("train.py", "--kind", "choice(2, 4)", devices=devices) == 0
    expected = by_hand(rest="fit(batch=8, logger=False)")
    assert [each.value for each in trials()] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.slow
def test_a_rate_that_is_scaled_by_the_number_of_ranks_is_that_of_one_device(caplog):
    rest = """
    class Scaling(Model):
        def configure_optimizers(self):
            ranks = self.trainer.world_size
            return torch.optim.SGD(self.parameters(), args.lr * ranks)

    fit(Scaling(), devices="auto")
    """
    assert sweep(write(rest), "--lr", "choice(0.05)", devices=2) == 0
    assert_scores_as_by_hand(1)
    assert "computes with `world_size`" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        "torch.utils.data.DistributedSampler(data) if self.trainer.world_size > 1 else None",
        "range(self.global_rank, len(data), self.trainer.world_size)",
    ],
)
def test_a_script_that_would_shard_its_data_keeps_the_batch_of_one_device(sampler, caplog):
    rest = f"""
    class Sharding(Model):
        def train_dataloader(self):
            data = loader().dataset
            return DataLoader(data, 4, sampler={sampler})

    pl.Trainer(max_epochs=2).fit(Sharding(), val_dataloaders=loader())
    """
    assert sweep(write(rest), "--lr", "choice(0.1)", devices=2) == 0
    assert trials()[0].value == pytest.approx(by_hand(rest="fit(batch=4)"), rel=1e-5)
    assert "deals out its data by itself" in caplog.text


@pytest.mark.slow
def test_a_stream_that_shards_itself_is_refused_a_second_rank():
    rest = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
            return iter(list(loader().dataset)[rank::ranks])

    pl.Trainer(max_epochs=1).fit(Model(), DataLoader(Stream(), 4), loader())
    """
    assert sweep(write(rest), "--lr", "choice(0.1)", devices=2) != 0
    assert "each further rank would add to its batch" in Path("sweep/trial_0/output.log").read_text()


@pytest.mark.slow
def test_no_other_rank_clears_a_folder_again_by_importing_a_module(caplog):
    Path("output.py").write_text("import os, shutil\nshutil.rmtree('out', True)\nos.mkdir('out')\nSCALE = 1")
    rest = """
    import output

    class Using(Model):
        def training_step(self, batch):
            return output.SCALE * self.loss(batch)

    open("out/split", "w").close()
    fit(Using())
    """
    assert sweep(write(rest), "--lr", "choice(0.1)", devices=2) == 0
    assert os.listdir("out") == ["split"]
    assert "`output` empties or removes a file" in caplog.text


@pytest.mark.slow
def test_a_failure_before_the_training_does_not_leave_later_logs_in_place(caplog):
    rest = """
    class Waiting(Model):
        def setup(self, stage):
            if not os.path.exists("has failed"):
                os.mkdir("has failed")
                raise ValueError("the data is not ready")

    fit(Waiting(), logger=pl.loggers.CSVLogger("logs"))
    """
    assert sweep(write(rest), "--lr", "choice(0.05, 0.1)") == 0
    assert_scores_as_by_hand(2)
    assert "Logs stay where the script puts them" not in caplog.text
    assert all(Path(f"sweep/trial_{number}/logs").exists() for number in range(2))


@pytest.mark.slow
def test_failures_are_shown_and_the_search_goes_on(capfd):
    write(
        """
        print("about to", args.kind)
        if args.kind == "deepspeed":
            fit(strategy="deepspeed_stage_2")
        elif args.kind == "counts":
            fit(devices=4, callbacks=[pl.callbacks.LambdaCallback(setup=lambda trainer, *_: trainer.world_size)])
        elif args.kind == "dies":
            os._exit(3)
        elif args.kind == "tests":
            pl.Trainer().test(Model(), loader())
        else:
            fit()
        """
    )
    kinds = "choice(deepspeed, counts, dies, tests, fine)"
    assert sweep("--seed", "5", "train.py", "--kind", kinds) == 0
    printed = capfd.readouterr().out
    errors = {each.params["kind"]: each.user_attrs.get("error") for each in trials()}
    assert sorted(states()) == ["COMPLETE", *["FAIL"] * 4]
    assert "strategy='deepspeed_stage_2'" in errors["deepspeed"]
    assert "reads `world_size`" in errors["counts"]
    assert "died" in errors["dies"]
    assert "It has logged 'test_loss'" in errors["tests"]
    assert "| about to dies" in printed


def test_it_gives_up_if_the_first_trials_all_fail_and_starts_over_once_that_is_mended(capfd):
    command = ["--trials", "9", write("fit()"), "--rate", "uniform(0, 1)"]
    assert sweep(*command) == 1
    printed, said = capfd.readouterr()
    assert states() == ["FAIL"] * 3
    assert "unrecognized arguments: --rate" in printed
    assert "The first 3 trials have all failed" in said
    assert sweep("--trials", "1", "--mode", "max", "train.py", "--lr", "uniform(0, 0.1)") == 0
    assert_scores_as_by_hand(1)


@pytest.mark.slow
def test_poor_trials_are_pruned_even_if_the_script_catches_that():
    write("try:\n    fit(max_epochs=4)\nexcept Exception:\n    note()")
    assert sweep("--trials", "3", "--prune", "--seed", "0", "train.py", "--lr", "uniform(0, 0.1)") == 0
    study = optuna.load_study(study_name="sweep", storage="sqlite:///sweep/study.db")
    study.enqueue_trial({"lr": 0.0})
    assert sweep("--trials", "4", "--prune", "train.py", "--lr", "uniform(0, 0.1)", devices=2) == 0
    assert states() == [*["COMPLETE"] * 3, "PRUNED"]
    assert len(notes()) == len(trials()[-1].intermediate_values) == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_shows_its_table_and_goes_on(how):
    write(
        """
        import time
        fit()
        note(lr=args.lr)
        while os.path.exists("sweep/trial_1") and not os.path.exists("go"):
            time.sleep(0.05)
        """
    )
    command = ["--trials", "3", "train.py", "--lr", "uniform(0.01, 0.2)"]
    terminal, its_end = pty.openpty()
    os.set_blocking(terminal, False)
    shown = bytearray()

    def shows(pattern):
        with suppress(BlockingIOError):
            shown.extend(os.read(terminal, 1 << 16))
        return re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace")))

    variables = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [sys.executable, "-m", "lightning_tune_dp", "sweep", "--cpus-per-device", "8", *command],
        env=os.environ | variables,
        stdout=its_end,
        stderr=its_end,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        wait_until(
            lambda: shows(r"1 of 3 trials done, 1 running. Best so far: trial 0.*\n.*\n\s*1\s+cpu\s+1\s+\d\.\d"), 60
        )
        wait_until(lambda: len(notes()) == 2)
        process.send_signal(how)
        wait_until(lambda: shows("never") or process.poll() is not None, DEADLINE)
    finally:
        process.kill()
        os.close(terminal)
        os.close(its_end)
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    wait_until(lambda: not psutil.pid_exists(notes()[1]["pid"]))
    Path("go").touch()
    assert sweep(*command) == 0
    assert_scores_as_by_hand(3)
    assert [each["lr"] for each in notes()] == [trials()[number].params["lr"] for number in (0, 1, 1, 2)]
