import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from embzarr.format.geometry import tiles
from tests.support.layouts import partitions


@settings(max_examples=300)
@given(st.data())
def test_tiling_agrees_with_counting_cells(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    boxes = data.draw(partitions(shape))
    boxes += data.draw(st.lists(st.sampled_from(boxes + data.draw(partitions(shape))), max_size=2))
    if len(boxes) > 1 and data.draw(st.booleans()):
        boxes.pop(data.draw(st.integers(0, len(boxes) - 1)))
    cover = np.zeros(shape, int)
    for offsets, sizes in set(boxes):
        cover[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))] += 1
    offsets, sizes = np.array(boxes * data.draw(st.sampled_from([1, 7]))).transpose(1, 0, 2)
    assert tiles(shape, offsets, sizes) == (cover == 1).all()
