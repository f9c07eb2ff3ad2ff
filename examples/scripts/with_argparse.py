"""lightning-tune-dp sweep --trials 8 with_argparse.py --lr 'loguniform(1e-3, 1e-1)' --layers 'int(1, 3)'"""

import argparse

import lightning.pytorch as pl
from digits import Classifier, Digits

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--layers", type=int, default=1)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

pl.seed_everything(0)
trainer = pl.Trainer(max_epochs=args.epochs, devices=1)
trainer.fit(Classifier(args.lr, args.layers), datamodule=Digits())
print("val_loss", trainer.callback_metrics["val_loss"].item())
