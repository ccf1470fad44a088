import json
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import embzarr
from tests.support.damage import edit_manifest, flip_bit, manifest
from tests.support.tables import SLOT_VALUES, write_slots

MARKUP = "</title></pre><script>alert('x')</script><img src=x>\x1b[31m"


@pytest.fixture
def saved(path):
    values, state = np.full((1000, 4), 1.5, np.float32), np.ones(1000, np.float32)
    values[[5, 700], 0], values[700, 1], values[9], state[250:] = np.nan, -np.inf, 0, 0
    with embzarr.Writer(path, step=7, metadata={MARKUP: MARKUP}) as writer:
        writer.add_table("user", values, optimizer=embzarr.OptimizerState("rowwise_adagrad", {"sum": state}))
        writer.add_table(MARKUP, values[5:6], optimizer=embzarr.OptimizerState(MARKUP, {MARKUP: values[5:6]}))
        writer.add_table("empty", values[:0])
        writer.add_table("thin", values[:, :0])
        writer.add_table("zeros", values[9:10])
        writer.add_dense(f"scale{MARKUP}", np.array(np.inf))
        writer.add_dense("counts", np.arange(24).reshape(2, 3, 4))
    return path


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def test_the_summary_names_the_rows(cli, saved):
    status, out, _ = cli("stats", saved)
    assert status == 0 and "\x1b" not in out
    assert "user 1,000 4 2 1 0 3 3 1 750 (75.0%)" in " ".join(out.split())
    assert "NaN or infinite values in 2 tables and 1 dense entry." in out
    assert "user: weight has 2 NaN and 1 infinite value in 2 rows: 5, 700" in out
    assert "unknown in 3 tables: no optimizer state was saved" in out


def test_json_is_strict(cli, saved):
    report = json.loads(cli("stats", saved, "--json").out, parse_constant=pytest.fail)
    assert report["tables"][0]["untouched_rows"]["count"] == 750
    assert report["tables"][1]["untouched_rows"] is None
    assert [entry["values"]["inf"] for entry in report["dense"]] == [1, 0]


def test_the_page_stands_alone_and_keeps_names_as_text(cli, saved, tmp_path):
    renamed = saved.rename(tmp_path / "<img src=x>")
    assert cli("stats", renamed, "--html", tmp_path / "a.html").status == 0
    page = Page(tmp_path / "a.html")
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in page.text and "@import" not in page.text and "\x1b" not in page.text
    assert MARKUP[:-5] in page.text and "2 rows: 5, 700" in page.text
    assert {("aria-label", "Shard layout"), ("aria-label", "Histogram of row norms")} <= page.attributes


def test_slot_numbers_are_not_passed_off_as_ids(cli, path):
    write_slots(path, weight=np.where(SLOT_VALUES == 4, np.nan, SLOT_VALUES))
    assert "1 row (slot numbers, not raw ids): 2" in cli("stats", path).out


def test_damage_is_an_error_and_leaves_no_page(cli, saved, tmp_path):
    flip_bit(saved / "tables/user/optimizer/sum/c.0.0", 10)
    status, out, err = cli("stats", saved, "--html", tmp_path / "a.html")
    assert (status, out) == (1, "") and "optimizer/sum/c.0.0" in err
    assert list(tmp_path.iterdir()) == [saved]


def test_an_unsupported_table_blocks_only_itself(cli, path, tmp_path):
    embzarr.write(path, {"old": SLOT_VALUES, "new": SLOT_VALUES})
    edit_manifest(path, "tables/new", lambda d: manifest(d).update(required_features=["delta"]))
    status, out, _ = cli("stats", path, "--html", tmp_path / "a.html")
    assert status == 3
    for text in out, Page(tmp_path / "a.html").text:
        assert "No NaN or infinite values in 1 table. Not examined: 1 entry." in text and "delta" in text


def test_progress_shows_on_a_terminal(cli, saved, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "scanning" in cli("stats", saved).err
