"""Dealing, splitting and pooling, for any size, batch size and rank count."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_tune_dp._lightning.data import dealing
from lightning_tune_dp._lightning.step.logged.pooling import pool

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
sizes, batch_sizes, rank_counts = st.integers(0, 200), st.integers(1, 40), st.integers(1, 9)


def batches_of(size, batch_size):
    return [list(range(start, min(start + batch_size, size))) for start in range(0, size, batch_size)]


@seeded
@given(sizes, batch_sizes, rank_counts, st.booleans(), st.booleans(), st.integers(1, 2))
def test_training_steps_hold_each_sample_once_and_in_order(size, batch_size, ranks, split, regroup, smallest):
    batches, dealer = batches_of(size, batch_size), dealing.Dealer(ranks, split, smallest, regroup)
    steps = list(dealer.steps(batches))
    assert [sample for parts in steps for part in parts for sample in part] == list(range(size))
    assert len(steps) == dealer.count_steps(len(batches))
    assert all(1 <= len(parts) <= ranks and all(parts) for parts in steps)
    if split:
        assert [[sample for part in parts for sample in part] for parts in steps] == batches


@seeded
@given(sizes, batch_sizes, rank_counts)
def test_drop_last_drops_a_short_step_but_never_the_only_one(size, batch_size, ranks):
    batches, dealer = batches_of(size - size % batch_size, batch_size), dealing.Dealer(ranks, False, drop_last=True)
    steps = list(dealer.steps(batches))
    assert len(steps) == dealer.count_steps(len(batches)) == max(len(batches) // ranks, min(len(batches), 1))


@seeded
@given(st.integers(1, 100), rank_counts, st.integers(1, 2))
def test_weighted_slices_average_to_the_mean_of_the_batch(size, ranks, smallest):
    batch = [math.sin(sample) for sample in range(size)]
    parts = dealing.split(batch, ranks, smallest)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert min(map(len, parts)) >= min(smallest, size)
    shares = [dealing.share_of(parts, rank) for rank in range(ranks)]
    means = [(sum(share.indices) / len(share.indices), share.samples) for share in shares]
    assert sum(mean * samples for mean, samples in means) == pytest.approx(sum(batch))
    assert pool(means, "mean") == pytest.approx(sum(batch) / size)


def test_pooling_ignores_ranks_without_data_and_keeps_nan():
    assert pool([(1.0, 5), (1.0, 4)], "mean") == 1
    assert [pool([(2.0, 1), (9.0, 0), (3.0, 1)], how) for how in ("mean", "sum", "max", "min")] == [2.5, 5, 3, 2]
    assert math.isnan(pool([(2.0, 1), (math.nan, 1)], "max"))


@seeded
@given(st.integers(1, 100), st.integers(1, 20), rank_counts, st.integers(1, 2))
def test_the_pieces_are_the_same_on_any_number_of_ranks(samples, size, ranks, smallest):
    runs = dealing.Dealer(ranks, True, smallest_piece=smallest).pieces(samples, size)
    pieces = [piece for run in runs for piece in run]
    assert [pieces] == dealing.Dealer(1, True, smallest_piece=smallest).pieces(samples, size)
    assert [sample for piece in pieces for sample in piece] == list(range(samples))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert max(map(len, pieces)) <= (3 if size == smallest == 2 else size)
    assert min(map(len, pieces)) > 1 or size <= 2 or samples == 1
