"""Summaries, and how parts make up a whole, with no Paddle."""

import numpy as np
import pytest

from progdiff.ir.values import added, gap_between
from progdiff.worker.one_card import layouts
from progdiff.worker.one_card.summaries import NotComparable, summarise, summarise_block
from progdiff.worker.one_card.tape import Tape

WHOLE = np.random.default_rng(0).normal(size=(60, 48)).astype("float32")


def test_stretches_add_up_and_an_order_shows():
    flat, whole = WHOLE.ravel(), summarise([WHOLE.ravel()])
    assert gap_between(added([summarise([flat[:1100]]), summarise([flat[1100:]], 1100)]), whole) < 1e-9
    assert gap_between(summarise([np.roll(flat, 1024)]), whole) > 0.5


def test_a_gap_estimates_the_norm_of_the_difference():
    noise = np.random.default_rng(1).normal(size=(200, WHOLE.size)) * 0.01
    gaps = [gap_between(summarise([WHOLE.ravel() + own]), summarise([WHOLE.ravel()])) for own in noise]
    assert min(gaps) > 0.003 and max(gaps) < 0.03


def test_blocks_add_up_along_either_axis():
    whole = summarise_block(WHOLE, 0, 0)
    by_rows = added([summarise_block(WHOLE[:20], 0, 0), summarise_block(WHOLE[20:], 20, 0)])
    by_columns = added([summarise_block(WHOLE[:, :8], 0, 0), summarise_block(WHOLE[:, 8:], 0, 8)])
    assert max(gap_between(by_rows, whole), gap_between(by_columns, whole)) < 1e-9


def held_as(tape, parts):
    return {rank: tape.store_array(np.ascontiguousarray(part)) for rank, part in enumerate(parts)}


def test_parts_and_their_replicas_make_up_the_whole(tmp_path):
    tape = Tape(tmp_path)
    held = held_as(tape, np.split(WHOLE, 2, 1) * 2)
    layout = layouts.in_rank_order("w", held, WHOLE.shape)
    assert [part.ranks for part in layout.parts] == [[0, 2], [1, 3]]
    assert np.array_equal(layout.whole(tape, held), WHOLE)
    with pytest.raises(NotComparable):
        layouts.in_rank_order("w", held, (60, 50))


def test_a_script_s_own_cut_is_followed_only_if_it_takes_each_column_once(tmp_path):
    tape = Tape(tmp_path)
    for parts, is_whole in (([WHOLE[:, ::2], WHOLE[:, 1::2]], True), ([WHOLE[:, :24], WHOLE[:, 1:25]], False)):
        held = held_as(tape, parts)
        layout = layouts.as_cut_from(WHOLE, layouts.in_rank_order("w", held, WHOLE.shape), parts)
        assert np.array_equal(layout.whole(tape, held), WHOLE) is is_whole


def test_the_parts_of_a_fused_weight_are_interleaved():
    columns = layouts.interleaved(((0, 2), (1, 1)), ((0, 4), (1, 2)), 2)
    assert [own.tolist() for own in columns] == [[0, 1, 4], [2, 3, 5]]
