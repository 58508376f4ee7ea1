import pytest


@pytest.mark.triton
def test_what_tritons_autotuner_writes_is_read(db, tmp_path, monkeypatch):
    from types import SimpleNamespace

    import triton
    from triton.runtime import autotuner

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(autotuner, "triton_key", lambda: "key")
    monkeypatch.setattr(
        autotuner, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    )
    monkeypatch.setattr("triton.compiler.compiler.make_backend", lambda _: SimpleNamespace(hash=lambda: ""))

    def scale(x, M, N, BLOCK):
        pass

    configs = [triton.Config({"BLOCK": block}, num_warps=8) for block in (32, 64, 128)]
    tuner = triton.autotune(configs, key=["M", "N"])(triton.runtime.JITFunction(scale))
    tuner.configs_timings = dict(
        zip(configs, [[0.3, 0.1, 0.4], [0.2, 0.2, 0.2], [float("inf")] * 3], strict=True)
    )
    tuner.check_disk_cache((512, 64, "torch.int32", "torch.float16"), configs, lambda: None)

    assert db.import_(tmp_path / "cache", sizes=["M", "N"]).trials == 3
    [found] = db.entries()
    assert (found.kernel, found.dtype, found.shape, found.time_us) == (
        "scale",
        "float16",
        {"M": 512, "N": 64},
        200,
    )
    assert found.config == {"BLOCK": 64, "num_warps": 8, "num_ctas": 1, "num_stages": 3}
