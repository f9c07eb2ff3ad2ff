"""Models whose loss is no mean over samples, each with what one would write for stock DDP."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import job

WORDS, LENGTH = 1000, 16


class TwoTowers(job.Classifier):
    """Under stock DDP it gathers by hand. Under our strategy it is the program for one device."""

    def __init__(self, hidden):
        super().__init__(hidden)
        self.other = job.Classifier(hidden).net

    def embed(self, batch):
        return self.net(batch[0]), self.other(batch[0].flip(1))

    def training_step(self, batch):
        left, right = map(nn.functional.normalize, self.embed(batch))
        loss = nn.functional.cross_entropy(10 * left @ right.T, torch.arange(len(left), device=self.device))
        self.log("train_loss", loss)
        return loss


class TwoTowersByHand(TwoTowers):
    def embed(self, batch):
        return (self.all_gather(each, sync_grads=True).flatten(0, 1) for each in super().embed(batch))


class LanguageModel(job.Classifier):
    """Stock DDP weighs the ranks alike, and so trains it wrongly. It is the bar for speed only."""

    def __init__(self, hidden):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"vocab_size": WORDS, "n_positions": LENGTH, "n_embd": hidden[0], "n_layer": len(hidden), "n_head": 2}
        self.net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def training_step(self, batch):
        self.log("train_loss", loss := self.net(**batch).loss)
        return loss

    @staticmethod
    def data(batch, count):
        ids = torch.randint(WORDS, (count, LENGTH))
        labels = ids.masked_fill(torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (count, 1)), -100)
        return DataLoader([{"input_ids": one, "labels": other} for one, other in zip(ids, labels, strict=True)], batch)


MODELS = {"two towers": (TwoTowersByHand, TwoTowers), "GPT-2": (LanguageModel, LanguageModel)}
"""For stock DDP, and for our strategy."""
