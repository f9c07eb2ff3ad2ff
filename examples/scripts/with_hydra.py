"""python with_hydra.py --multirun hydra/launcher=tune_dp hydra.launcher.devices=2 model.lr=0.1,0.01"""

import hydra
import lightning.pytorch as pl
from digits import Classifier, Digits
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="base", version_base=None)
def main(config: DictConfig) -> float:
    pl.seed_everything(config.seed_everything)
    trainer = pl.Trainer(**config.trainer)
    trainer.fit(Classifier(**config.model), datamodule=Digits())
    print("val_loss", score := trainer.callback_metrics["val_loss"].item())
    return score


if __name__ == "__main__":
    main()
