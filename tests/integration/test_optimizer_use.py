"""Steps that change an optimizer, a scheduler or the gradients, which no record of the user's objects holds."""

import pytest
import torch

from tests.models import Regression, loader
from tests.one_device import assert_one_answer, fitting, in_pieces
from tests.ways import STEP, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
in_slices_and_pieces = pytest.mark.parametrize("size", [None, 2], ids=["slices", "pieces"])


def training(mixin, **options):
    return fitting(mixin, lambda: loader(48, 8), lambda: loader(23, 4), max_epochs=2, **options)


class Averaging(torch.optim.SGD):
    """As a schedule-free one, it has other weights for evaluation."""

    def use_the_average(self, wanted):
        (group,) = self.param_groups
        if group.setdefault("uses_the_average", False) != wanted:
            for weight in group["params"]:
                other = self.state[weight].get("other", weight.detach() / 2)
                self.state[weight]["other"] = weight.detach().clone()
                weight.data.copy_(other)
            group["uses_the_average"] = wanted


@in_slices_and_pieces
@pytest.mark.parametrize("interval", [None, 5], ids=["each epoch", "in mid-epoch"])
def test_steps_that_swap_the_weights_with_an_optimizers_state(size, interval):
    class Model(Regression):
        def loss(self, batch):
            self.optimizers().use_the_average(not self.training)
            return super().loss(batch)

        def configure_optimizers(self):
            return Averaging(self.parameters(), 0.05)

    assert_one_answer(training(Model, val_check_interval=interval), strategy=in_pieces(size))


@in_slices_and_pieces
@pytest.mark.parametrize(
    ("batches", "warns"), [({0}, []), ({1, 2, 5}, ["a setting of an optimizer"])], ids=["the first", "later ones"]
)
def test_validation_steps_that_step_a_scheduler(size, batches, warns):
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            if batch_idx in batches:
                self.lr_schedulers().step()
            super().validation_step(batch, batch_idx)

        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [
                torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            ]

    assert_one_answer(training(Model), strategy=in_pieces(size), warns=warns)


USES_OF_THE_GRADIENTS = {
    "clearing": lambda model: model.optimizers().zero_grad(),
    "clipping": lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "logging": lambda model: model.log(
        "sum", sum(each.grad.sum() for each in model.parameters() if each.grad is not None) + 0.0, on_epoch=True
    ),
}


@in_slices_and_pieces
@pytest.mark.parametrize("use", USES_OF_THE_GRADIENTS)
def test_a_training_step_that_uses_the_gradients_of_earlier_passes(use, size):
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            USES_OF_THE_GRADIENTS[use](self)
            return self.loss(batch)

    assert_one_answer(training(Model, accumulate_grad_batches=2), strategy=in_pieces(size), tolerance=1e-7)


def test_a_step_that_only_moves_a_layer_is_divided():
    class Model(Regression):
        def forward(self, x):
            return self.net.to(x.device)(x)

    assert_exact(training(Model), STEP)
