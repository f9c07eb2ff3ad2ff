"""An `nn.DataParallel` training loop, turned into a DDP trial. The comments mark what changed."""

import argparse
import tempfile

import torch
import torch.distributed as dist
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_tune_dp import report, run_on_ranks, with_devices

BATCH_SIZE = 64


def loop(config: dict) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # a bare "cuda" is this rank's card
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

    torch.manual_seed(0)  # so that all ranks shuffle alike
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    model = DistributedDataParallel(network)  # was: nn.DataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])

    for _ in range(config["epochs"]):
        for batch in torch.randperm(1408).split(BATCH_SIZE):
            rows = batch[rank::ranks]  # DataParallel divided each batch for you
            loss = nn.functional.cross_entropy(model(x[rows].to(device)), y[rows].to(device), reduction="sum")
            optimizer.zero_grad()
            (loss * ranks / len(batch)).backward()  # DDP averages over the ranks
            optimizer.step()

        rows = torch.arange(1408, len(x))
        with torch.no_grad():
            right = (network(x[rows[rank::ranks]].to(device)).argmax(1) == y[rows[rank::ranks]].to(device)).sum()
        dist.all_reduce(right)
        report({"accuracy": right / len(rows)})  # was: tune.report(...)


def train(config: dict) -> None:
    run_on_ranks(loop, config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="for each trial")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage:
        best = (
            tune.Tuner(
                with_devices(train, arguments.devices),
                param_space={"lr": tune.loguniform(3e-3, 3e-2), "epochs": arguments.epochs},
                tune_config=tune.TuneConfig(
                    metric="accuracy", mode="max", num_samples=arguments.trials, reuse_actors=True
                ),
                run_config=tune.RunConfig(storage_path=storage, verbose=0),
            )
            .fit()
            .get_best_result()
        )
    print(f"Best config: {best.config}, accuracy {best.metrics['accuracy']:.3f}")
