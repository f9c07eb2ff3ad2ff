"""Networks for which a card has kernels of its own, in the precisions that people train in."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from lightning_tune_dp._ranks.internals import cudnn_dropout
from lightning_tune_dp._ranks.process.randomness import RandomState
from tests.gpu.ranks import on_cards
from tests.models import build
from tests.one_device import assert_warns, run
from tests.ways import CALLS, STEP, ways_taken

pytestmark = pytest.mark.usefixtures("two_ranks")
WORDS, LENGTH, WIDTH = 20, 12, 32


def sentences():
    """Word 0 pads them."""
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(1, WORDS, (88, LENGTH), generator=generator)
    lengths = torch.randint(3, LENGTH + 1, (88,), generator=generator)
    return DataLoader(TensorDataset(words * (torch.arange(LENGTH) < lengths[:, None]), lengths), 16)


class Tagger:
    """Its loss is a mean over the words that are no padding."""

    way = STEP

    def __init__(self, dropout):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(WORDS, WIDTH), self.make_body(dropout), nn.Linear(WIDTH, WORDS)

    def training_step(self, batch):
        return self.criterion(self.head(self.encode(self.embed(batch[0]), *batch)), *batch)

    def criterion(self, logits, words, lengths):
        return functional.cross_entropy(logits.transpose(1, 2), words, ignore_index=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Attention(Tagger):
    def make_body(self, dropout):
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout, batch_first=True)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def encode(self, vectors, words, lengths):
        return self.body(vectors, src_key_padding_mask=words == 0)


class CausalAttention(Attention):
    """Without a mask for the padding, torch takes flash or cuDNN attention in 16 bits."""

    def encode(self, vectors, words, lengths):
        return self.body(vectors, nn.Transformer.generate_square_subsequent_mask(LENGTH, self.device), is_causal=True)


class Lstm(Tagger):
    def make_body(self, dropout):
        return nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout)

    def encode(self, vectors, words, lengths):
        return self.body(vectors)[0]


class FlatteningLstm(Lstm):
    def encode(self, vectors, words, lengths):
        self.body.flatten_parameters()
        return self.body(vectors)[0]


class PackedGru(Tagger):
    def make_body(self, dropout):
        return nn.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout)

    def encode(self, vectors, words, lengths):
        packed = rnn.pack_padded_sequence(vectors, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.body(packed)[0], batch_first=True, total_length=LENGTH)[0]


class Convolution(Tagger):
    def make_body(self, dropout):
        layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.Dropout2d(dropout), nn.Conv2d(8, 2, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def encode(self, vectors, words, lengths):
        return self.body(vectors.unflatten(2, (2, -1)).transpose(1, 2)).transpose(1, 2).flatten(2)


class Ctc(Lstm):
    def criterion(self, logits, words, lengths):
        return functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), words, lengths, lengths // 3) / LENGTH


def contrastive(mixin):
    class Contrastive(mixin):
        way = f"{CALLS} of `model.body`"

        def criterion(self, logits, words, lengths):
            first, second = (functional.normalize(logits[:, at].float()) for at in (0, 1))
            return functional.cross_entropy(5 * first @ second.T, torch.arange(len(words), device=self.device))

    return Contrastive


NETWORKS = {
    each.__name__: each for each in (Attention, CausalAttention, Lstm, FlatteningLstm, PackedGru, Convolution, Ctc)
}
NETWORKS |= {f"contrastive {each.__name__}": contrastive(each) for each in (Attention, Lstm, Convolution)}
TOLERANCES = {"32-true": 0.005, "16-mixed": 0.02, "bf16-mixed": 0.05}
"""As a share of how far the weights move. cuDNN computes 32 bits in TF32, which has the digits of 16."""


def weights_of(model):
    return torch.cat([each.detach().cpu().flatten() for each in model.parameters()])


def movement(mixin, ranks, strategy=None, dropout=0.0, precision="32-true"):
    def program(make_trainer):
        start = weights_of(model := build(pl, mixin, dropout))
        make_trainer().fit(model, sentences(), sentences() if hasattr(mixin, "validation_step") else None)
        return weights_of(model) - start

    with ways_taken() as lines:
        moved, said = run(program, ranks, strategy, accelerator="gpu", devices=1, max_epochs=2, precision=precision)
    assert_warns(said)
    assert not ranks or [line.startswith(mixin.way) for line in lines] == [True], lines
    return moved


def assert_moves_alike(actual, expected, tolerance, record_property):
    record_property("differs by", f"{(share := (actual - expected).norm() / expected.norm()):.1e}")
    assert share < tolerance


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name, precision, record_property):
    actual, expected = (movement(NETWORKS[name], ranks, on_cards, precision=precision) for ranks in (2, None))
    assert_moves_alike(actual, expected, TOLERANCES[precision], record_property)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("name", ["Attention", "CausalAttention", "Lstm", "contrastive Attention", "contrastive Lstm"])
def test_dropout_inside_a_kernel_is_the_same_in_pieces(name, precision, record_property):
    actual, expected = (
        movement(NETWORKS[name], ranks, partial(strategy, micro_batch_size=4), 0.3, precision)
        for ranks, strategy in ((2, on_cards), (1, TuneDDPStrategy))
    )
    assert_moves_alike(actual, expected, TOLERANCES[precision], record_property)


@pytest.mark.parametrize("name", ["Lstm", "FlatteningLstm"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_lstm(name, ranks, record_property):
    def program(make_trainer):
        start = weights_of(model := build(pl, NETWORKS[name], 0.0))
        make_trainer().fit(model, sentences())
        return weights_of(model) - start

    strategy = TuneFSDPStrategy if ranks == 1 else partial(on_cards, TuneFSDPStrategy)
    actual, expected = (run(program, each, strategy, accelerator="gpu", devices=1)[0] for each in (ranks, None))
    assert_moves_alike(actual, expected, 1e-3, record_property)


@pytest.mark.parametrize("layers", [1, 2])
def test_an_undivided_lstm_drops_what_it_does_on_one_device(layers, record_property):
    """torch seeds cuDNN's own generator from the card's, also for a single layer, which drops nothing."""

    class Centred(nn.LSTM):
        def forward(self, vectors):
            return super().forward(vectors - vectors.mean((0, 1)))

    class Model(Lstm):
        way = f"{CALLS} of `model.head` ("

        def make_body(self, dropout):
            return Centred(WIDTH, WIDTH, layers, batch_first=True, dropout=dropout)

        def encode(self, vectors, words, lengths):
            return functional.dropout(self.body(vectors)[0], 0.1, self.training)

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

    actual, expected = (movement(Model, ranks, on_cards, 0.3) for ranks in (2, None))
    assert_moves_alike(actual, expected, 1e-3, record_property)


def test_a_saved_state_repeats_an_rnns_dropout_and_saving_changes_nothing():
    layer, vectors = nn.GRU(4, 4, 2, dropout=0.5).cuda(), torch.ones(8, 8, 4, device="cuda")
    cudnn_dropout.follow([layer])

    def draw():
        return torch.cat([layer(vectors)[0], torch.rand_like(vectors)]).detach()

    torch.manual_seed(0)
    expected = [draw() for _ in range(3)]
    torch.manual_seed(0)
    states, actual = zip(*((RandomState.capture(vectors.device), draw()) for _ in range(3)), strict=True)
    repeated = [state.restore(vectors.device) or draw() for state in reversed(states)]
    torch.testing.assert_close((actual, repeated[::-1]), (expected, expected), rtol=0, atol=0)
    assert not torch.equal(expected[1][:8], expected[2][:8])
