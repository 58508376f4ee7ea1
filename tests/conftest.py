import gc
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Before Triton is imported: it decides between compiling and interpreting as each function is decorated.
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter

    interpreter.speed_up()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests that share a GPU would disturb each other's timings, so there they run one at a time."""
    return 0 if HAS_GPU else min(4, len(os.sched_getaffinity(0)))


@pytest.fixture(autouse=True, scope="module")
def with_earlier_objects_frozen():
    """Otherwise each full collection of garbage walks every test, and all that they have imported or kept."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Every test has a database and folders of its own, and none of the user's settings."""
    import veritune as vt

    for name in ("VERITUNE_BUCKETS", "VERITUNE_ON_MISS", "VERITUNE_TOKEN", "VERITUNE_READ_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("VERITUNE_DB", str(tmp_path / "test.db"))
    vt.use(None)
    return vt.Database()
