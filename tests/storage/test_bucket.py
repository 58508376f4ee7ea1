import copy
import json
import pickle

from facts import entry

from veritune.storage.bucket import Bucket
from veritune.storage.records import Entry

BUCKET = Bucket({"rows": (257, 512), "cols": (2, None), "k": (8, 8), "op": "sum"})
SHAPE = {"rows": 300, "cols": 10**12, "k": 8, "op": "sum"}


def test_a_bucket_holds_the_shapes_inside_its_ranges():
    assert BUCKET.holds(SHAPE) and Bucket.exact(SHAPE).holds(SHAPE)
    for change in [{"rows": 256}, {"rows": 513}, {"cols": 1}, {"op": "max"}, {"k": 8.0}, {"other": 1}]:
        assert not BUCKET.holds(SHAPE | change)
    assert not Bucket.exact({"n": 1}).holds({"n": True}) and not Bucket.exact({"n": True}).holds({"n": 1})


def test_part_of_a_shape_is_admitted_but_not_held():
    assert BUCKET.admits({"rows": 300}) and not BUCKET.holds({"rows": 300})
    assert not BUCKET.admits({"rows": 3}) and not BUCKET.admits({"other": None})


def test_a_bucket_sorts_before_those_that_enclose_it():
    for inner in [BUCKET | {"rows": (300, 400)}, BUCKET | {"cols": (2, 2**62)}, Bucket.exact(SHAPE)]:
        assert BUCKET.encloses(inner) and not inner.encloses(BUCKET) and inner.width < BUCKET.width


def test_buckets_overlap_if_they_share_a_shape():
    for change in [{"rows": (512, 600)}, {"rows": (1, 257)}, {"rows": (300, None)}, {"cols": (1, 2)}]:
        assert BUCKET.overlaps(BUCKET | change) and (BUCKET | change).overlaps(BUCKET)
    for change in [{"rows": (513, None)}, {"cols": (0, 1)}, {"op": "max"}, {"k": 8.0}, {"other": (1, 1)}]:
        assert not BUCKET.overlaps(BUCKET | change) and not (BUCKET | change).overlaps(BUCKET)


def test_a_bucket_is_labelled_with_its_ranges():
    assert BUCKET.label == "rows=257-512 cols=2+ k=8 op=sum"
    assert BUCKET.spans == {"rows": (257, 512), "cols": (2, None)}


def test_the_bucket_of_an_entry_prints_as_a_dict():
    bucket = entry(1).bucket
    assert str(bucket) == f"{bucket}" == repr(bucket) == "{'n': (257, 512)}"


def test_a_program_may_change_the_bucket_of_an_entry():
    bucket = same = entry(1).bucket
    assert bucket.pop("n") == (257, 512)
    bucket["k"] = (1, 2)
    bucket |= {"op": "sum"}
    assert same == {"k": (1, 2), "op": "sum"}


def test_a_bucket_can_be_copied():
    for copied in [pickle.loads(pickle.dumps(BUCKET)), copy.deepcopy(BUCKET)]:
        assert type(copied) is Bucket and copied == BUCKET


def test_the_bucket_of_an_entry_is_usable_as_a_dict():
    made = entry(1)
    for each in [made, Entry.parse(made.id, made.body), entry(1, bucket=made.bucket)]:
        assert type(each.bucket) is Bucket and type(each.model_dump()["bucket"]) is dict
        assert each.bucket == {"n": (257, 512)} and json.dumps(each.bucket) == '{"n": [257, 512]}'


def test_a_bucket_is_cut_only_on_the_side_that_could_not_be_checked():
    bucket, unchecked = Bucket({"n": (5, 8), "m": (5, 8)}), [{"n": 8, "m": 8}, {"n": 8, "m": 6}]
    assert bucket.narrowed({"n": 6, "m": 6}, unchecked) == {"n": (5, 6), "m": (5, 8)}
    assert bucket == {"n": (5, 8), "m": (5, 8)}
