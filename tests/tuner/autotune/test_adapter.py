"""`vt.autotune` while serving: on a GPU if there is one, else in Triton's interpreter."""

import copy
import threading

import pytest
import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.tuner.lookup.serving import flush_misses

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


@triton.jit
def add_to(x, out, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 1):
    tl.static_assert(BLOCK < 512)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + SCALE * tl.load(x + at, at < n), at < n)


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def added(kernel, device, n=48, **kwargs):
    x, out = torch.ones(n, device=device), torch.zeros(n, device=device)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, **kwargs)
    return out.unique().tolist()


def test_a_miss_runs_the_first_config_that_works_once_and_warns(device):
    kernel = vt.autotune(blocks(512, 32, 16), ["n"], None, ["out"])(add_to)
    with pytest.warns(vt.MissWarning, match="add_to at n=48"):
        assert added(kernel, device) == [1]
    assert added(kernel, device) == [1]
    assert kernel.best_config is kernel.configs[1]
    assert list(kernel.cache.values()) == [kernel.configs[1]]
    assert isinstance(kernel, triton.runtime.Autotuner)
    assert kernel.fn is add_to


def test_every_launch_that_misses_is_counted(device, db, monkeypatch):
    kernel = vt.autotune(blocks(512, 32), ["n"])(add_to)
    for _ in range(3):
        added(kernel, device)
    flush_misses()
    assert max(miss.count for miss in db.miss_records()) == 3
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    with pytest.raises(vt.MissError):
        added(kernel, device)


def test_if_no_config_works_the_error_is_tritons_own(device):
    with pytest.raises(triton.TritonError):
        added(vt.autotune(blocks(512, 1024), ["n"])(add_to), device)


def test_a_miss_can_be_an_error_but_one_config_is_never_a_miss(device, monkeypatch):
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    kernel = vt.autotune(blocks(16, 32), ["n"])(add_to)
    with pytest.raises(vt.MissError):
        added(kernel, device)
    kernel.configs = blocks(32)
    assert added(kernel, device) == [1]
    kernel.configs = blocks(16)
    assert added(kernel, device) == [1]
    assert kernel.best_config.kwargs == {"BLOCK": 16}


def test_pruning_decides_which_config_is_first(device):
    def small_enough(configs, named_args, **kwargs):
        return [*(config for config in configs if config.kwargs["BLOCK"] < named_args["n"]), *blocks(8)]

    prune = {"early_config_prune": small_enough, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    kernel = vt.autotune(blocks(16, 32, 64), ["n"], prune_configs_by=prune)(add_to)
    for n, block in [(48, 32), (20, 16), (5, 8), (48, 32)]:
        assert added(kernel, device, n) == [1]
        assert kernel.best_config.kwargs == {"BLOCK": block}


def test_heuristics_above_and_below_and_a_configs_hook_run_on_every_launch(device):
    hooked = blocks(32, 16, pre_hook=lambda args: args["out"].fill_(args["BLOCK"]))
    below = triton.heuristics({"SCALE": lambda args: args["BLOCK"] + len(args["x"])})
    kernel = vt.autotune(hooked, [])(below(add_to))
    assert [added(kernel, device, n) for n in (48, 48, 64)] == [[112], [112], [128]]
    kernel = triton.heuristics({"SCALE": lambda args: args["n"]})(vt.autotune(hooked, [])(add_to))
    assert [added(kernel, device, n) for n in (48, 48, 64)] == [[80], [80], [96]]


def test_run_launches_and_warmup_does_not(device):
    kernel = copy.copy(vt.autotune(blocks(32, 16), ["n"])(add_to))
    x, out = torch.ones(32, device=device), torch.zeros(32, device=device)
    assert len(kernel.warmup(x, out, 32, grid=(1,))) == 2
    kernel.run(x, out, 32, grid=(1,), warmup=True)
    assert not out.any()
    kernel.run(x, n=32, out=out, SCALE=3, grid=(1,), warmup=False)
    assert out.unique().tolist() == [3]
    assert kernel.best_config is kernel.configs[0]


def test_first_calls_from_two_threads_keep_their_own_arguments(device):
    meeting, one_at_a_time, seen = threading.Barrier(2, timeout=60), threading.Lock(), {}

    def prune(configs, named_args):
        meeting.wait()
        one_at_a_time.acquire()  # The interpreter cannot run two kernels at once.
        return [config for config in configs if config.kwargs["BLOCK"] == named_args["n"]]

    def call(n):
        try:
            seen[n] = added(kernel, device, n)
        finally:
            one_at_a_time.release()

    kernel = vt.autotune(blocks(16, 32), ["n"], {"early_config_prune": prune})(add_to)
    threads = [threading.Thread(target=call, args=(n,)) for n in (16, 32)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert seen == {16: [1], 32: [1]}
    assert {key[0]: config.kwargs["BLOCK"] for key, config in kernel.cache.items()} == {16: 16, 32: 32}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: vt.autotune(blocks(16), ["n"])(lambda x: x), "Put it above @triton.jit"),
        (lambda: vt.autotune([{"BLOCK": 16}], ["n"])(add_to), "must be a triton.Config"),
        (lambda: vt.autotune(blocks(16), ["n"], buckets={"m": "pow2"})(add_to), 'rule for "m"'),
        (lambda: vt.autotune(blocks(16), ["n"], scratch="ouy")(add_to), 'scratch names "ouy"'),
        (lambda: added(vt.autotune(blocks(16, 32), ["n"])(add_to), "cpu", BLOCK=8), "which its configs set"),
        (lambda: vt.tuning(trials=0).__enter__(), "trials must be a positive"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_key_that_names_no_argument_gets_one_warning(device, caplog):
    kernel = vt.autotune(blocks(16, 32), ["n", "size", "x"])(add_to)
    assert added(kernel, device) == added(copy.copy(kernel), device, 64) == [1]
    [warning] = caplog.messages
    assert warning.startswith('add_to has "size" in its key, but no such argument')
