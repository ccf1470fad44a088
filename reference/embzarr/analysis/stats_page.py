"""The page of `stats`, which loads nothing and runs nothing. Its plots are inline SVG of a bounded size."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import jinja2
import numpy as np

from embzarr.analysis.stats_report import (
    COLUMNS,
    Histogram,
    StatsReport,
    TableStats,
    cells,
    counted,
    number,
    untouched,
)
from embzarr.checkpoint.tree import Tree
from embzarr.display import visible
from embzarr.format import tagged
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Sharding, TableEntry
from embzarr.format.geometry import Shape

WIDTH, HEIGHT, TOP = 336, 96, 16
RANK_COLOURS = 8
MOST_SHARDS = 64
"""With more, neighbours are drawn as one."""
_MERGED_CELLS = (32, 4)


def render(report: StatsReport, tree: Tree) -> Iterator[str]:
    listings = {listing.key: listing for listing in tree.index(TABLES)}

    def sharding_of(table: TableStats) -> Sharding:
        """Read when it is drawn, as the shard lists of many tables can be large."""
        entry = tree.entry(listings[table.key]).entry
        assert isinstance(entry, TableEntry)
        return entry.sharding

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("embzarr", "analysis"),
        autoescape=True,
        finalize=visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(cells=cells, counted=counted, number=number, untouched=untouched)
    environment.filters.update(sharding=sharding_of, thousands="{:,}".format)
    environment.globals.update(norm_histogram=norm_histogram, row_bands=row_bands, shard_layout=shard_layout)
    metadata = json.dumps(tagged.encode(report.metadata, "metadata"), indent=2, ensure_ascii=False)
    template = environment.get_template("stats_page.html")
    return template.generate(report=report, metadata=metadata, columns=COLUMNS)


def _figure(label: str, body: str, left: str, middle: str, right: str, top: str = "") -> str:
    """Only numbers and fixed words go into a plot, so the template may take it as it is."""
    base = TOP + HEIGHT
    return (
        f'<svg viewBox="0 0 {WIDTH} {base + 20}" role="img" aria-label="{label}">{body}'
        f'<path class="axis" d="M0 {base}.5h{WIDTH}"/><text y="10">{top}</text>'
        f'<text y="{base + 15}">{left}</text>'
        f'<text class="mid" x="{WIDTH // 2}" y="{base + 15}">{middle}</text>'
        f'<text class="end" x="{WIDTH}" y="{base + 15}">{right}</text></svg>'
    )


def _bars(style: str, edges: Sequence[float], heights: Sequence[float], least: int = 2) -> str:
    """Edges and heights run from 0 to 1. A bar is at least `least` high, so that a single row shows."""
    outline = "".join(
        f"M{left * WIDTH:.0f} {TOP + HEIGHT}v-{max(least, round(height * HEIGHT))}"
        f"H{max(right * WIDTH - 1, left * WIDTH + 1):.0f}V{TOP + HEIGHT}z"
        for left, right, height in zip(edges, edges[1:], heights, strict=False)
        if height
    )
    return f'<path class="{style}" d="{outline}"/>'


def norm_histogram(histogram: Histogram) -> str:
    edges, counts = histogram.edges, histogram.counts
    peak = max(counts)
    bars = _bars("norm", np.linspace(0, 1, len(edges)).tolist(), [count / peak for count in counts])
    middle = math.sqrt(edges[0]) * math.sqrt(edges[-1])
    top = f"tallest bar: {counted(peak, 'row')}"
    return _figure("Histogram of row norms", bars, number(edges[0]), number(middle), number(edges[-1]), top)


def row_bands(table: TableStats) -> str:
    """The untouched share of each band of rows, with a mark on the bands that hold a NaN or an infinity."""
    rows, idle = table.shape[0], table.untouched_rows
    non_finite = [found.non_finite_rows for found in table.faults().values()]
    starts = [*range(0, rows, (idle or non_finite[0]).band_rows), rows]
    edges = [start / rows for start in starts]
    body = f'<path class="ground" d="M0 {TOP}h{WIDTH}v{HEIGHT}H0z"/>'
    if idle:
        body += _bars("idle", edges, (np.array(idle.bands) / np.diff(starts)).tolist())
    if non_finite:
        marked = np.any([found.bands for found in non_finite], axis=0)
        body += _bars("fault", edges, (marked * 0.12).tolist())
    top = "full height: all rows untouched" if idle else ""
    return _figure("Untouched and non-finite rows by position", body, "row 0", "", f"{rows - 1:,}", top)


def shard_layout(sharding: Sharding, shape: Shape) -> str:
    """Rows run from left to right and columns from top to bottom; the colour follows the rank."""
    filled = (sharding.table.sizes > 0).all(axis=1)
    corners = np.hstack([sharding.table.offsets, sharding.table.offsets + sharding.table.sizes])[filled]
    boxes, first, copies = np.unique(corners, axis=0, return_index=True, return_counts=True)
    ranks = sharding.table.ranks[filled][first]
    edges = boxes / np.tile(shape, 2)
    if len(boxes) > MOST_SHARDS:
        body, top = _merged(edges), f"{len(boxes):,} shards: neighbours are drawn as one"
    else:
        shards = zip(boxes.tolist(), edges.tolist(), ranks.tolist(), copies.tolist(), strict=True)
        body, top = "".join(_shard(*shard) for shard in shards), "columns run down; labels are ranks"
    return _figure("Shard layout", body, "row 0", "", f"{shape[0] - 1:,}", top)


def _outline(edges: Sequence[float]) -> str:
    left, right = (round(edge * WIDTH) for edge in edges[::2])
    top, bottom = (TOP + round(edge * HEIGHT) for edge in edges[1::2])
    return f"M{left} {top}H{right}V{bottom}H{left}z"


def _shard(box: list[int], edges: list[float], rank: int, copies: int) -> str:
    holder = f"rank {rank}" if copies == 1 else f"{copies:,} replicas"
    tip = f"{holder}: rows {box[0]}:{box[2]}, columns {box[1]}:{box[3]}"
    drawn = f'<path class="shard r{rank % RANK_COLOURS}" d="{_outline(edges)}"><title>{tip}</title></path>'
    width, height = (edges[2] - edges[0]) * WIDTH, (edges[3] - edges[1]) * HEIGHT
    labels = [holder, str(rank)] if copies == 1 else [holder]
    if height >= 12 and (fitting := [label for label in labels if 7 * len(label) + 4 <= width]):
        x, y = (edges[0] + edges[2]) / 2 * WIDTH, TOP + (edges[1] + edges[3]) / 2 * HEIGHT + 4
        drawn += f'<text class="mid rank" x="{x:.0f}" y="{y:.0f}">{fitting[0]}</text>'
    return drawn


def _merged(edges: NDArray) -> str:
    """Snaps the shards to a coarse grid and drops those that vanish; the rest still tile the table."""
    cells = np.tile(_MERGED_CELLS, 2)
    snapped = np.round(edges * cells) / cells
    outlines: defaultdict[int, str] = defaultdict(str)
    for index, box in enumerate(snapped[(snapped[:, 2:] > snapped[:, :2]).all(axis=1)].tolist()):
        outlines[index % 2] += _outline(box)
    return "".join(f'<path class="shard m{shade}" d="{outline}"/>' for shade, outline in outlines.items())
