"""Training steps that are no plain mean over samples, each with the way that it should take."""

import random

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tests.models import Regression
from tests.ways import CALLS, STEP

STEPS = {}


def takes(way, because=""):
    def register(mixin):
        STEPS[mixin.__name__] = mixin, way, because
        return mixin

    return register


def dense(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs)).double()


class Classifier(Regression):
    def __init__(self):
        super().__init__()
        self.net, self.kept = dense(4, 3), []

    def labels(self, batch):
        return batch[0][:, :3].argmax(1)

    def loss(self, batch):
        return self.criterion(self(batch[0]), self.labels(batch), batch)

    def criterion(self, logits, labels, batch):
        return functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)


def with_loss(name, way, criterion):
    return takes(way)(type(name, (Classifier,), {"criterion": lambda self, *args: criterion(*args)}))


def each_loss(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none")


def masked(logits, labels, batch):
    counts = (batch[2] % 3 + 1).double()
    return (each_loss(logits, labels) * counts).sum() / counts.sum()


def rarely_ignored(logits, labels, batch):
    """No rehearsal has one of those rows."""
    return functional.cross_entropy(logits, labels.masked_fill(batch[2] % 64 // 3 == 15, -100))


def rarely_masked(logits, labels, batch):
    return each_loss(logits, labels)[batch[2] % 64 // 3 != 15].mean()


def rarely_left_out(logits, labels, batch):
    chosen = [at for at, row in enumerate(batch[2].tolist()) if row % 64 // 3 != 15]
    return each_loss(logits, labels)[chosen].mean()


def two_divisors(logits, labels, batch):
    return rarely_ignored(logits, labels, batch) + logits.square().mean()


def dice(logits, labels, batch):
    chances, wanted = logits.softmax(1), functional.one_hot(labels, 3)
    return 1 - (2 * (chances * wanted).sum(0) / (chances + wanted).sum(0)).mean()


with_loss("Summed", STEP, lambda logits, labels, _: each_loss(logits, labels).sum() / 20)
with_loss(
    "ByClass", STEP, lambda logits, labels, _: functional.cross_entropy(logits, labels, logits.new_tensor([0.1, 1, 5]))
)
with_loss("Masked", STEP, masked)
with_loss("RarelyIgnored", STEP, rarely_ignored)
with_loss("RarelyMasked", STEP, rarely_masked)
with_loss("RarelyLeftOut", CALLS, rarely_left_out)
with_loss("TwoDivisors", CALLS, two_divisors)
with_loss("Root", CALLS, lambda logits, labels, _: each_loss(logits, labels).mean().sqrt())
with_loss("Dice", CALLS, dice)
with_loss("Floored", CALLS, lambda logits, labels, _: each_loss(logits, labels).mean().clamp(min=0.95))
with_loss(
    "Hardest", CALLS, lambda logits, labels, _: each_loss(logits, labels).topk(min(10, len(labels))).values.mean()
)
with_loss("Ranking", CALLS, lambda logits, labels, _: (logits[:, :1] - logits[:, 1]).sigmoid().mean())


def per_task(logits, labels, batch):
    known = (batch[2][:, None] + torch.arange(3, device=logits.device)) % 16 < 14
    return ((logits.square() * known).sum(0) / known.sum(0)).mean()


with_loss("PerTask", CALLS, per_task)
with_loss("FirstEight", CALLS, lambda logits, labels, _: each_loss(logits, labels)[:8].mean())


@takes(CALLS)
class Ramped(Classifier):
    def criterion(self, logits, labels, batch):
        return (
            super().criterion(logits, labels, batch) + max(self.global_step - 4, 0) * logits.mean(0).square().sum() / 9
        )


@takes(CALLS, "reads logged values")
class ReadsItsLog(Classifier):
    def criterion(self, logits, labels, batch):
        self.log("mean", logits.mean())
        self.kept.append(self.trainer.callback_metrics["mean"].item())
        return super().criterion(logits, labels, batch)


@takes(CALLS, "BatchNorm")
class Prototypes(Classifier):
    def __init__(self):
        super().__init__()
        self.norm, self.prototypes = nn.BatchNorm1d(3, affine=False).double(), nn.Parameter(torch.randn(3, 3).double())

    def criterion(self, logits, labels, batch):
        return super().criterion(logits @ self.norm(self.prototypes), labels, batch)


@takes(CALLS, "among those of the others")
class CountsKinds(Classifier):
    def loss(self, batch):
        self.log("kinds", float(len(batch[2].clamp(max=44).unique())), on_epoch=True)
        return super().loss(batch)


@takes(CALLS, "among those of the others")
class LogsItsShareOfKinds(Classifier):
    def loss(self, batch):
        self.log("kinds", len(torch.unique(batch[2].where(batch[2] != 47, 32))) / len(batch[2]), on_epoch=True)
        return super().loss(batch)


@takes(CALLS, "among those of the others")
class CountsRuns(Classifier):
    def loss(self, batch):
        self.log("runs", float(len(batch[2].clamp(max=36).unique_consecutive())), on_epoch=True)
        return super().loss(batch)


@takes(CALLS, "scale_grad_by_freq")
class ByFrequency(Classifier):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 4, scale_grad_by_freq=True).double()

    def loss(self, batch):
        return self.net(self.table(batch[2] % 12)).square().mean()


@takes(CALLS, "should_stop")
class StopsItself(Classifier):
    def loss(self, batch):
        self.trainer.should_stop = len(batch[0]) < 16 or self.global_step == 5
        return super().loss(batch)


@takes(CALLS)
class Pruned(Classifier):
    def on_train_start(self):
        for layer in (self.net[0], self.net[-1]):
            prune.l1_unstructured(layer, "weight", 0.3)


@takes(STEP)
class Penalized(Classifier):
    def loss(self, batch):
        return super().loss(batch) + 0.01 * sum(each.norm() for each in self.parameters())


@takes(CALLS)
class TwoTowers(Classifier):
    def __init__(self):
        super().__init__()
        self.other, self.temperature = dense(4, 3), nn.Parameter(torch.ones(1, dtype=torch.float64))

    def loss(self, batch):
        similarities = functional.normalize(self.net(batch[0])) @ functional.normalize(self.other(batch[0].cos())).T
        return functional.cross_entropy(
            similarities / self.temperature, torch.arange(len(similarities), device=self.device)
        )


@takes(CALLS, "random numbers")
class Mixup(Classifier):
    def loss(self, batch):
        share, order, labels = np.random.beta(1, 1), torch.randperm(len(batch[0])), self.labels(batch)
        logits = self(share * batch[0] + (1 - share) * batch[0][order])
        return (share * each_loss(logits, labels) + (1 - share) * each_loss(logits, labels[order])).mean()


@takes(CALLS, "random numbers")
class LateCoin(Classifier):
    def forward(self, x):
        return self.net(x.flip(0) if self.global_step > 4 and random.random() < 0.5 else x)


@takes(CALLS)
class Variational(Classifier):
    def __init__(self):
        super().__init__()
        self.decoder = dense(3, 3)

    def forward(self, x):
        mean = self.net(x)
        return self.decoder(mean + torch.randn_like(mean))


@takes(CALLS)
class LateTerm(Classifier):
    def criterion(self, logits, labels, batch):
        return super().criterion(logits, labels, batch) - (logits.var(0).mean() if self.global_step > 4 else 0)


@takes(CALLS, "`model.centre`")
class LateCentre(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def criterion(self, logits, labels, batch):
        if self.global_step > 4:
            self.centre.lerp_(logits.detach().mean(0), 0.1)
        return super().criterion(logits - self.centre, labels, batch)


@takes(CALLS, "`model.kept`")
class Window(Classifier):
    def criterion(self, logits, labels, batch):
        self.kept.append((loss := super().criterion(logits, labels, batch)).detach())
        if len(self.kept) > 5:
            self.kept.pop(0)
        return loss


@takes(CALLS, "`model.queue`")
class Queue(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(20, 3, dtype=torch.float64))

    def criterion(self, logits, labels, batch):
        loss = super().criterion(logits, labels, batch) + (logits @ self.queue.T).tanh().mean()
        self.queue = torch.cat([logits.detach(), self.queue])[:20]
        return loss


@takes(CALLS, "optimizer.param_groups")
class OwnSchedule(Classifier):
    def loss(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.99
        return super().loss(batch)


@takes(STEP)
class Bookkeeping(Classifier):
    def __init__(self):
        super().__init__()
        self.score = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.group = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3) for kind in (torchmetrics.Recall, torchmetrics.AUROC)]
        )
        self.hits, self.wide = (torchmetrics.Accuracy("multiclass", num_classes=3) for _ in range(2))
        self.worst = torchmetrics.MaxMetric()

    def criterion(self, logits, labels, batch):
        loss = super().criterion(logits, labels, batch)
        self.log("score", self.score(logits, labels), on_epoch=True)
        self.log("halved", self.hits(logits, labels).mul_(0.5))
        self.wide.update(logits[..., None].expand(-1, -1, 400), labels[:, None].expand(-1, 400))
        self.log("wide", self.wide, on_step=False, on_epoch=True)
        self.log("score object", self.score, on_step=True, on_epoch=True)
        self.group.update(logits, labels)
        self.worst(loss)
        self.log_dict({"worst": self.worst, **self.group}, on_step=False, on_epoch=True)
        self.log("total", logits.square().sum())
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        if self.global_step % 3 == 2:
            self.log("now and then", logits.mean(), on_epoch=True)
        self.kept.append({"loss": loss.item(), "rows": batch[2].tolist(), "time first": logits.detach().T})
        return loss


@takes(CALLS, "the logged `median`")
class Median(Classifier):
    def criterion(self, logits, labels, batch):
        self.log("median", logits[:, 0].median(), on_epoch=True)
        return super().criterion(logits, labels, batch)


@takes(CALLS, "reads the batch")
class HookBeforeTheStep(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.kept.append(batch[0].std())


@takes(STEP)
class HookWithTheBatch(Classifier):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.kept.append(batch[0].std())


@takes(STEP)
class HookWithTheOutputs(Classifier):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "logits": self(batch[0]).detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.kept.append((outputs["loss"], outputs["logits"].std()))

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm(), reduce_fx="sum", on_step=False, on_epoch=True)


@takes(CALLS, "gradient hook")
class Clamped(Classifier):
    def on_train_start(self):
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


@takes(CALLS)
class Checkpointed(TwoTowers):
    is_reentrant = True

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        return checkpoint(lambda x: self.net(x).tanh(), x, use_reentrant=self.is_reentrant).var(0).sum()


takes(CALLS)(type("CheckpointedTheNewWay", (Checkpointed,), {"is_reentrant": False}))


@takes(STEP)
class CheckpointedTwice(Classifier):
    def forward(self, x):
        return sum(checkpoint(self.net, each.requires_grad_(), use_reentrant=True) for each in (x + 0, x.cos()))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, losses, counts):
        ctx.slope = counts / counts.sum()
        return (losses * ctx.slope).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


with_loss(
    "FusedMean",
    CALLS,
    lambda logits, labels, batch: Fused.apply(each_loss(logits, labels), (batch[2] % 16 < 13).double()),
)


@takes(CALLS)
class CheckpointInside(Classifier):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)

    def criterion(self, logits, labels, batch):
        return dice(logits, labels, batch)


@takes(CALLS)
class FixedBatchSize(Classifier):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4).double()

    def loss(self, batch):
        if self.training:
            batch = self.cell(batch[0][None], batch[0].new_zeros(1, 16, 4))[0][0], *batch[1:]
        return super().loss(batch)


@takes(CALLS, "manual")
class Adversarial(Classifier):
    """With a gradient penalty, which needs second derivatives."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.maker, self.critic = dense(2, 4), dense(4, 1)

    def training_step(self, batch, batch_idx):
        for_maker, for_critic = self.optimizers()
        made = self.maker(torch.randn(len(batch[0]), 2, dtype=torch.float64).to(self.device))
        between = ((made.detach() + batch[0]) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        for_critic.zero_grad()
        penalty = (slope.norm(dim=1) - 1).square().mean()
        self.manual_backward(self.critic(made.detach()).mean() - self.critic(batch[0]).mean() + penalty)
        for_critic.step()
        with for_maker.toggle_model():
            for_maker.zero_grad()
            self.critic(made).mean().neg().backward()
            for_maker.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.05) for each in (self.maker, self.critic)]


@takes(CALLS, "manual")
class GradientsByHand(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for parameter, gradient in zip(
            self.parameters(), torch.autograd.grad(self.loss(batch), [*self.parameters()]), strict=True
        ):
            parameter.grad = gradient.sign() / 10
        self.optimizers().step()


@takes(CALLS)
class TwiceThroughTheClosure(TwoTowers):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0].mul_(2)
        return batch

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=2, history_size=2)


@takes(CALLS)
class SwitchesItsMode(Classifier):
    def __init__(self):
        super().__init__()
        self.net = dense(4, 3, nn.Dropout(0.5))

    def loss(self, batch):
        self.net.eval()
        logits = self.net(batch[0])
        self.net.train(self.training)
        return dice(logits, self.labels(batch), batch)


@takes(CALLS)
class OnlyRankZeroLooks(TwoTowers):
    def training_step(self, batch, batch_idx):
        if self.trainer.is_global_zero and batch_idx == 1:
            self.kept.append(self.net(batch[0].sin()).detach())
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            torch.rand(())

    def loss(self, batch):
        return super().loss([batch[0] + torch.rand(()).item()])


@takes(CALLS)
class BatchedJacobian(Classifier):
    def loss(self, batch):
        slopes = torch.autograd.functional.jacobian(
            lambda x: self(x).sum(0), batch[0], create_graph=True, vectorize=True
        )
        return super().loss(batch) + slopes.norm()


class Convolution(nn.Linear):
    def forward(self, x, neighbours):
        return torch.sparse.mm(neighbours, super().forward(x))


@takes(CALLS)
class SparseNeighbours(Classifier):
    def __init__(self):
        super().__init__()
        self.convolution = Convolution(4, 4).double()

    def forward(self, x):
        return self.net(self.convolution(x, (x @ x.T).relu().to_sparse()))


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


@takes(CALLS, "gradients")
class ClampedLate(Classifier):
    """The samples that are rehearsed stay far below the clamp."""

    def loss(self, batch):
        weights = 0.1 + 100 * (batch[2] // 4 == 10)
        return (weights * each_loss(Clamp.apply(self(batch[0])), self.labels(batch))).mean()


@takes(CALLS, "it changes")
class StepsItsSchedulers(Classifier):
    def training_step(self, batch, batch_idx):
        self.lr_schedulers().step()
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
        inner = [kinds.LinearLR(optimizer, total_iters=5), kinds.CosineAnnealingLR(optimizer, 9)]
        return [optimizer], [kinds.SequentialLR(optimizer, inner, [6])]
