import numpy as np

import embzarr
from tests.cli.test_stats import MARKUP, Page
from tests.support.damage import flip_bit


def shown(value, tmp_path):
    (tmp_path / "page").write_text(value._repr_html_(), "utf-8")
    page = Page(tmp_path / "page")
    assert (
        set(page.tags) <= {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}
        and "\x1b" not in page.text
    )
    return page.text


def test_names_and_ids_stay_text_in_a_notebook(tmp_path):
    a, b = tmp_path / "<img src=a>", tmp_path / "b"
    for path, values in (a, np.ones((40, 20))), (b, np.ones((40, 20)) * 2):
        embzarr.write(
            path, {MARKUP: values}, ids={MARKUP: [MARKUP, *map(str, range(39))]}, metadata={1: MARKUP}
        )
    table = embzarr.open(a).tables[MARKUP]
    reports = embzarr.diff(a, b), embzarr.stats(a), embzarr.quantize(a, tmp_path / "q", bits=8)
    for value in embzarr.open(a), table, table.nearest("0", k=39), *reports:
        assert "<img src=x>" in shown(value, tmp_path)
    assert "Only the first 30" in shown(table.nearest("0", k=39), tmp_path)
    assert "<img src=x>" in shown(
        embzarr.export(a, MARKUP, tmp_path / "<img src=x>.npy", id_kind="row"), tmp_path
    )


def test_damage_is_shown_and_not_raised(path, tmp_path):
    embzarr.write(path, {"t": np.ones((2, 2))})
    flip_bit(path / "tables/t/zarr.json", 9)
    for value in embzarr.open(path), embzarr.open(path).tables["t"]:
        assert "does not match its digest" in shown(value, tmp_path)
