from hypothesis import given, settings
from hypothesis import strategies as st

from veritune.storage.bucket import Bucket
from veritune.tuner.checking.inputs import sample_shapes
from veritune.tuner.declare.buckets import Buckets


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 5000), min_size=1, max_size=6),
    st.sampled_from(["pow2", "min2", "zero_nonzero", [16, 256]]),
)
def test_each_size_is_checked_at_both_edges_and_on_both_sides_of_16(sizes, rule):
    shape = {f"n{axis}": size for axis, size in enumerate(sizes)}
    bucket = Buckets.parse(rule, "k").of(shape)
    samples = [shape, *sample_shapes(shape, bucket, 0, dict)]
    assert all(bucket.holds(sample) for sample in samples)
    for name, (low, high) in bucket.items():
        seen = {sample[name] for sample in samples}
        assert min(seen) == low and max(seen) >= (high or 4 * shape[name])
        assert {size % 16 == 0 for size in seen} == {size % 16 == 0 for size in range(low, max(seen) + 1)}


def test_a_declined_edge_is_replaced_by_the_nearest_size_that_is_accepted():
    bucket = Bucket({"n": [65, 128]})
    samples = sample_shapes({"n": 96}, bucket, 0, lambda shape: None if shape["n"] % 8 else shape)
    assert {72, 128} <= {sample["n"] for sample in samples} <= set(range(72, 129, 8))
