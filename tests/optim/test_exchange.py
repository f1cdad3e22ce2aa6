"""The geometry of blocks among ranks and in flat partitions."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain.optim import blocks, exchange


@given(st.integers(2, 12), st.integers(2, 12), st.integers(2, 5), st.data())
def test_a_span_meets_a_block_in_one_run(rows, columns, size, data):
    start = data.draw(st.integers(0, rows * columns))
    stop = data.draw(st.integers(start, rows * columns))
    matrix, span = torch.arange(rows * columns).view(rows, columns), exchange.Span(start, stop, 3)
    flat = torch.cat([torch.full((5,), -1), matrix.flatten()[start:stop]])[2:]
    for block in blocks.blocks_of(matrix, size):
        entries, run = block.of(matrix).flatten().tolist(), exchange._overlap(block, span)
        held = [
            entry
            for patch in exchange._patches(block, span)
            for entry in patch.of(flat).flatten().tolist()
        ]
        assert (
            held
            == entries[run.start : run.stop]
            == [entry for entry in entries if start <= entry < stop]
        )


@given(st.integers(1, 128))
def test_every_block_has_one_owner_and_rounds_are_bounded(ranks):
    shapes = [(2048, 2048)] * 4 + [(5632, 2048)] * 2 + [(2048, 5632)]
    matrices = [torch.empty(shape, device="meta") for shape in shapes * 8]
    rounds = blocks.deal(matrices, 1024, ranks)
    owned = [
        [(id(b.parameter), b.name) for round_ in rounds for b in round_.batches[rank]]
        for rank in range(ranks)
    ]
    assert len({name for names in owned for name in names}) == sum(map(len, owned)) == 8 * (16 + 30)
    assert max(map(len, owned)) - min(map(len, owned)) <= 1
    assert (
        max(
            round_.shape[0] * round_.shape[1] * len(batch)
            for round_ in rounds
            for batch in round_.batches
        )
        <= 2**25
    )
