"""Kernels keep the fingerprints, judges, scopes and job ids that releases gave them.

If one of these changes, what users have stored for such a kernel is no longer served.

The promise is about unchanged source, and the built-in kernels do change. So each release's source of them is
kept, and runs here on the present tuner:

    git archive COMMIT kernels ':!kernels/bundle/*.json' | xz -9 > tests/release/sources/COMMIT.tar.xz
"""

import tarfile

import pytest
from releases import (
    FOLDER,
    RELEASES,
    breaks,
    describe_autotuned_kernels,
    describe_kernels,
    h,
    pinned,
    scope_here,
)


def changes(module, present, releases=RELEASES):
    """Scopes are compared by their ids, so one that has gained a field differs too."""
    found = []
    for release in releases:
        for name, kernel in pinned(release, "kernels")[module].items():
            assert all(h(record["scope"]) == id for id, record in kernel["scopes"].items())
            records = [
                record | {"scope": scope_here(record["scope"])} for record in kernel["scopes"].values()
            ]
            expected = kernel | {"scopes": {h(record["scope"]): record for record in records}}
            found += breaks(expected, present.get(name), f"{release.name}/{name}")
    return "\n".join(found)


def test_a_release_is_pinned():
    assert "f9cdc81" in [release.name for release in RELEASES]


@pytest.mark.slow
def test_torch_kernels_are_the_same_kernels(tmp_path):
    assert changes("torch_kernels", describe_kernels("torch_kernels", tmp_path)) == ""


@pytest.mark.triton
def test_a_releases_built_in_and_other_triton_kernels_are_the_same_kernels(release, tmp_path, monkeypatch):
    with tarfile.open(FOLDER / "sources" / f"{release.name}.tar.xz") as archive:
        archive.extractall(tmp_path / "source", filter="data")
    monkeypatch.setenv("RELEASED_SOURCE", str(tmp_path / "source"))
    assert changes("triton_kernels", describe_kernels("triton_kernels", tmp_path), [release]) == ""


@pytest.mark.triton
def test_todays_built_in_kernels_describe_calls_as_a_releases_did(release, tmp_path):
    """Their code may differ. `verify` can then renew a user's entries, as long as the rest does not."""

    def calls(kernel):
        records = kernel["scopes"].values()
        return {h(each | {"scope": scope_here(each["scope"]) | {"code": None}}) for each in records}

    present = describe_kernels("triton_kernels", tmp_path)
    for name, kernel in pinned(release, "kernels")["triton_kernels"].items():
        assert calls(present[name]) == calls(kernel), present[name]["scopes"]


@pytest.mark.triton
def test_autotuned_kernels_are_the_same_kernels(tmp_path):
    present = describe_autotuned_kernels(tmp_path)
    # This launch updates a tensor of zeros, and a job now asks whether those hide faults. Its kernel's judge
    # is the same, so its entries and revocations hold. Its earlier search had no such check, and runs again.
    kernel = present["with_partial_sums"]
    [(scope, entry)] = kernel["scopes"].items()
    for each in (kernel, entry):
        each["judge"], extra_check = each["judge"].split("+")
        assert extra_check == "blanks"
    changed = [line.partition(" was ")[0] for line in changes("autotuned_kernels", present).splitlines()]
    assert changed == [f"f9cdc81/with_partial_sums/scopes/{scope}/search"]
