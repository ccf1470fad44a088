import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given

from embzarr.analysis import stats_page
from embzarr.format.entries import Sharding
from embzarr.format.geometry import ShardTable
from tests.support.layouts import partitions


def layout(shape, boxes, copies=1):
    offsets, sizes = (np.array(part * copies) for part in zip(*boxes, strict=True))
    return stats_page.shard_layout(
        Sharding("any", len(sizes), ShardTable(offsets, sizes, np.arange(len(sizes)))), shape
    )


def assert_fills_the_picture_once(svg):
    cover = np.zeros((stats_page.TOP + stats_page.HEIGHT, stats_page.WIDTH), int)
    for shard in ElementTree.fromstring(svg).iter("path"):
        if "shard" in shard.get("class"):
            for corners in re.findall(r"M(\d+) (\d+)H(\d+)V(\d+)", shard.get("d")):
                left, top, right, bottom = map(int, corners)
                cover[top:bottom, left:right] += 1
    assert (cover[stats_page.TOP :] == 1).all()


@given(partitions((1000, 64)))
def test_any_layout_is_drawn_whole(boxes):
    assert_fills_the_picture_once(layout((1000, 64), boxes))


@pytest.mark.parametrize(("down", "across"), [(4096, 1), (1, 128), (500, 16)])
def test_thousands_of_shards_make_a_small_picture(down, across):
    boxes = [((3 * row, column), (3, 1)) for row in range(down) for column in range(across)]
    svg = layout((3 * down, across), boxes)
    assert_fills_the_picture_once(svg)
    assert len(svg) < 4000 and f"{len(boxes):,} shards" in svg


def test_shards_name_their_rank_and_replicas_are_drawn_once():
    halves = [((0, 0), (6, 4)), ((6, 0), (4, 4))]
    assert "rank 1: rows 6:10, columns 0:4" in layout((10, 4), halves)
    assert layout((10, 4), halves, copies=3).count("3 replicas: rows") == 2
