"""How blocks are assigned to ranks, and where they lie in ZeRO's flat partitions."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain.optim import Shampoo, blocks, exchange


@given(st.integers(2, 12), st.integers(2, 12), st.integers(2, 5), st.data())
def test_a_span_overlaps_a_block_in_consecutive_elements(rows, columns, block_size, data):
    start = data.draw(st.integers(0, rows * columns))
    stop = data.draw(st.integers(start, rows * columns))
    # Each element of the matrix holds its own index.
    matrix = torch.arange(rows * columns).view(rows, columns)
    # The partition is itself a view, and the span begins three elements into it.
    flat = torch.cat([torch.full((5,), -1), matrix.flatten()[start:stop]])[2:]
    span = exchange.ShardSpan(start, stop, flat_offset=3)
    for block in blocks.split_matrix(matrix, block_size):
        elements = block.select(matrix).flatten().tolist()
        expected = [element for element in elements if start <= element < stop]
        overlap = exchange._overlap(block, span)
        assert elements[overlap.start : overlap.stop] == expected
        in_partition = []
        for rectangle in exchange._overlap_rectangles(block, span):
            in_partition += rectangle.select(flat).flatten().tolist()
        assert in_partition == expected


@given(st.integers(1, 128))
def test_every_block_has_one_owner_and_batches_are_bounded(world_size):
    layer_shapes = [(2048, 2048)] * 4 + [(5632, 2048)] * 2 + [(2048, 5632)]
    matrices = [torch.empty(shape, device="meta") for shape in layer_shapes * 8]
    rounds = blocks.schedule_rounds(
        matrices, 1024, world_size, Shampoo.scratch_numel, Shampoo.max_batch_numel
    )
    owned = [
        [(id(block.parameter), block.name) for round_ in rounds for block in round_.batches[rank]]
        for rank in range(world_size)
    ]
    distinct = {block for rank_blocks in owned for block in rank_blocks}
    assert len(distinct) == sum(map(len, owned)) == 8 * (16 + 30)
    assert max(map(len, owned)) - min(map(len, owned)) <= 1
    for round_ in rounds:
        rows, columns = round_.shape
        assert rows * columns * max(map(len, round_.batches)) <= 2**25
