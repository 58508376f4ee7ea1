"""Whatever goes wrong in a call, its tensors are freed as the caller lets go, with no collector."""

import contextlib
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from serving import DECLARED, scaling, winner
from triton.runtime.errors import OutOfResources

import veritune as vt

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def is_freed(call, raises=(), device="cpu"):
    x = torch.ones(4, 8, device=device)
    with contextlib.suppress(raises):
        call(x)
        assert not raises
    reference = weakref.ref(x)
    del x
    return reference() is None


def failing(errors, **declared):
    """A kernel that raises what `errors` has for its block."""

    def fails(x, *, config):
        if make := errors.get(config["BLOCK"]):
            raise make()
        errors.pop(None, None)  # This makes it state, which a fingerprint leaves out.

    return vt.tunable(**DECLARED | declared)(fails)


def too_large():
    return OutOfResources(2, 1, "shared memory")


@pytest.mark.parametrize("is_cached", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize(
    ("errors", "declared", "raises"),
    [
        ({2: too_large}, {}, ()),
        ({2: vt.NotApplicable}, {}, ()),
        ({2: too_large, 1: too_large}, {}, OutOfResources),
        ({2: ValueError}, {"mutates": "x"}, ValueError),
        (dict.fromkeys((1, 2, 3, 4), vt.NotApplicable), {}, vt.NotApplicable),
    ],
)
def test_a_declared_kernel_whose_winner_fails(db, errors, declared, raises, is_cached):
    kernel = failing(later := {}, **declared)
    db.add([winner(kernel, 2, torch.ones(4, 8))])
    assert not is_cached or is_freed(kernel)
    later.update(errors)
    assert is_freed(kernel, raises)


def test_a_call_that_cannot_be_made_again_because_it_updates_in_place(db):
    kernel = failing(later := {}, mutates="x")
    db.add([winner(kernel, 2, torch.ones(4, 8))])
    assert is_freed(kernel)
    later[2] = too_large
    assert is_freed(kernel, OutOfResources)


def test_a_call_that_finds_the_database_broken(tmp_path, caplog):
    (tmp_path / "broken.db").write_text("This is no database. " * 20)
    vt.use(tmp_path / "broken.db")
    assert is_freed(scaling())
    assert "until vt.refresh()" in caplog.text


@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 512)
    tl.store(x + tl.arange(0, 32), 2.0)


def launching(*blocks):
    kernel = vt.autotune([triton.Config({"BLOCK": block}) for block in blocks], [])(fill)
    return lambda x: kernel[lambda meta: (len(x) // 4,)](x)


@pytest.mark.triton
@pytest.mark.parametrize(("blocks", "raises"), [((512, 32), ()), ((512, 1024), triton.TritonError)])
def test_an_autotuned_kernel_whose_config_does_not_compile(device, blocks, raises):
    launch = launching(*blocks)
    assert is_freed(launch, raises, device) and is_freed(launch, raises, device)


@pytest.mark.slow
@pytest.mark.triton
def test_a_launch_that_is_tuned(device):
    launch = launching(512, 16, 32)
    with vt.tuning() as results:
        assert is_freed(launch, (), device)
    assert results[0].winner


@pytest.mark.slow
@pytest.mark.parametrize("most", [2, 0], ids=["some fail", "all fail"])
def test_real_arguments_that_are_tuned(most):
    @vt.tunable(space={"BLOCK": [1, 2, 3]})
    def doubled(x, *, config):
        assert config["BLOCK"] <= most
        return 2 * x

    results = []
    assert is_freed(lambda x: results.extend(vt.tune(doubled, [(x,)])))
    assert results[0].rejected and bool(results[0].winner) == bool(most)
