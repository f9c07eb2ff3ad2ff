"""Lightning's `StochasticWeightAveraging` sets itself up as an epoch starts, which a resumed fit may be past."""

from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def set_up_again(trainer: Trainer, *, epoch_ended: bool) -> None:
    """It averages only once for an epoch, however often it is asked, but would clear BatchNorm's statistics again."""
    stock, model = namespace_of(trainer).callbacks.StochasticWeightAveraging, trainer.lightning_module
    for callback in callbacks_of(trainer):
        if isinstance(callback, stock):
            buffers = {name: each.clone() for name, each in model.named_buffers() if name.endswith(_STATISTICS)}
            stock.on_train_epoch_start(callback, trainer, model)
            for name, value in buffers.items():
                model.get_buffer(name).copy_(value)
            if epoch_ended:
                stock.on_train_epoch_end(callback, trainer)
