from hypothesis import strategies as st

from embzarr.format.geometry import Box


@st.composite
def partitions(draw, shape):
    """Boxes that tile the shape, some of them empty."""
    boxes = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 9))):
        offsets, sizes = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, sizes[axis]))

        def changed(values, value, axis=axis):
            return (*values[:axis], value, *values[axis + 1 :])

        boxes.append(Box(offsets, changed(sizes, cut)))
        boxes.append(Box(changed(offsets, offsets[axis] + cut), changed(sizes, sizes[axis] - cut)))
    return boxes
