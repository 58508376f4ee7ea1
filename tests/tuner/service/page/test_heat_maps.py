import itertools

import pytest
from facts import scope
from hypothesis import given, settings
from hypothesis import strategies as st
from shown import missed, won

import veritune as vt
from veritune.storage.records import Revocation
from veritune.storage.selection import Selection
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.service.page import limits
from veritune.tuner.service.page.contents import read_contents


def section_of(*records):
    database = vt.Database(MemoryStore("memory"))
    database.add(records)
    [section] = read_contents(database, Selection()).sections.shown
    return section


def map_of(*records):
    [found] = section_of(*records).maps.shown
    return found


def labels(found):
    return {
        (*map(str, row), str(column)): cell and cell.label
        for row, cells in found.rows
        for column, cell in zip(found.columns, cells, strict=True)
    }


def test_each_bucket_shows_its_state_and_a_hole_shows_between_them():
    old = {"scope": scope(code="old"), "created": "2025-01-01"}
    found = map_of(
        won({"n": 16}, "n"),
        won({"n": 16}, "n", **old),
        won({"n": 32}, "n", **old),
        missed({"n": 100}, 1500),
        missed({"n": 120}, 10),
        missed({"n": 200}, 3),
        won({"n": 256}, "n", default_us=12),
        won({"n": 512}, "n", scope=scope(arch="imported", device="NVIDIA_H200"), evidence="imported"),
    )
    assert labels(found) == {
        ("≤16",): "2.00x",
        ("≤32",): "stale",
        ("≤64",): None,
        ("≤128",): "! 1.5k",
        ("≤256",): "1.20x",
        ("≤512",): "import",
    }


def test_a_counters_records_count_once_and_a_revoked_entry_not_at_all():
    revoked = won({"n": 300}, "n")
    ending = Revocation(scope=revoked.scope, config=revoked.config, shape={"n": 400}, reason="wrong")
    section = section_of(revoked, ending, *(missed({"n": 300}, n, counter="a" * 32) for n in (1, 8)))
    assert (section.totals.counts, section.totals.missed_calls) == ({"missed": 1}, 8)


def test_each_dtype_and_layout_has_a_map_of_its_own():
    scopes = [scope(), scope(dtype="float32"), scope(arguments={"x": "bfloat16 order=1,0"})]
    maps = section_of(*(won({"n": 1}, scope=each) for each in scopes)).maps.shown
    assert sorted(each.title for each in maps) == ["bfloat16", "bfloat16 · x: order=1,0", "float32"]


def test_a_kernel_with_no_sizes_has_one_cell():
    assert labels(map_of(won({}))) == {("",): "2.00x"}


def test_sizes_that_never_vary_go_in_the_caption_and_equal_ones_share_an_axis():
    shapes = [{"B": 8, "L": n, "S": n, "op": op} for n in (4, 8, 16) for op in ("max", "sum")]
    found = map_of(*(won(shape, "BLS") for shape in shapes))
    assert (found.axes.across, found.axes.down, found.fixed) == ("L = S", ["op"], "B=5-8")


def test_layers_with_many_sizes_get_a_row_each():
    layers = [dict(zip("NCHWKRSspg", [32, *range(n, n + 9)], strict=True)) for n in range(5)]
    found = map_of(*(won(layer | {"layout": layout}) for layer in layers for layout in ("nchw", "nhwc")))
    assert (found.axes.across, len(found.rows)) == ("layout", 5)


def test_a_miss_falls_in_the_bucket_that_holds_it_however_wide():
    wide = [won({"n": low}, bucket={"n": [low, high]}) for low, high in ((1, 16), (17, 256), (257, None))]
    found = map_of(*wide, missed({"n": 9000}, 2, scope(code="new")))
    assert labels(found) == {("1-16",): "2.00x", ("17-256",): "2.00x", ("257+",): "! 2"}


def test_too_many_values_and_rows_are_gathered_and_none_is_lost():
    shapes = itertools.product((1, 2, 3, 5, 9, 17, 33, 65, 129), range(9), range(9))
    found = map_of(*(won({"a": a + (a > 32) * (2 * b + c), "b": b, "c": c}) for a, b, c in shapes))
    assert (found.grouped, bool(found.axes.merged), found.left_out) == (["a"], True, 0)


VALUES = st.one_of(
    st.integers(-3, 70), st.integers(0, 2**70), st.sampled_from([True, None, 0.5, "", "1", "é"])
)


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), VALUES, VALUES, VALUES), min_size=1, max_size=40))
def test_every_entry_and_miss_is_in_one_cell_or_is_counted_as_left_out(marks):
    records = []
    for is_entry, is_bucketed, *values in marks:
        shape = dict(zip("abc", values, strict=True))
        bucketed = [name for name in "ab" if is_bucketed and type(shape[name]) is int]
        records.append(won(shape, bucketed) if is_entry else missed(shape))
    section = section_of(*records)
    [found] = section.maps.shown
    drawn = sum(cell.count for _, cells in found.rows for cell in cells if cell)
    assert drawn > 0 and drawn + found.left_out == section.totals.counts.total()
    assert len(found.columns) <= limits.COLUMNS and len(found.rows) <= limits.ROWS
