"""lightning-tune-dp sweep --trials 8 with_cli.py fit --config base.yaml --model.lr 'loguniform(1e-3, 1e-1)'"""

from digits import Classifier, Digits
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    cli = LightningCLI(Classifier, Digits)
    print("val_loss", cli.trainer.callback_metrics["val_loss"].item())
