"""A repeated launch must be the one that Triton would make. The driver and the compiler are stand-ins."""

import itertools
from collections import defaultdict

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

import veritune as vt

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]
OFFSET, MOST = tl.constexpr(1), 100


def source(x, n, scale, MODE: tl.constexpr, BLOCK: tl.constexpr, last=7):
    tl.store(x, OFFSET)


class Machine:
    """Notes each call of the launcher's C function, and counts those that came through Triton."""

    def __init__(self):
        self.device, self.stream, self.launches, self.by_triton = 0, 100, [], 0
        self.target = GPUTarget("cuda", 90, 32)
        self.jit = triton.JITFunction(source)
        self.jit._do_compile = self._compile
        assert self.jit.cache_key  # This finds the globals that it uses, as a compile would.

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream + device

    def get_current_target(self):
        return self.target

    def _compile(self, key, signature, device, *_):
        def through_triton(*_):
            self.by_triton += 1

        launcher, compiled = object.__new__(CudaLauncher), object.__new__(CompiledKernel)
        for kind in ("global", "profile"):
            vars(launcher).update({f"{kind}_scratch_size": 0, f"{kind}_scratch_align": 1})
        vars(launcher).update(launch_cooperative_grid=0, launch_pdl=0, gsan_enabled=False, num_ctas=1)
        vars(launcher).update(arg_annotations=(), kernel_signature=b"", launch=self._launch)
        vars(compiled).update(function=(key, device), packed_metadata=(4, 1, 0), _run=launcher, module=None)
        compiled.launch_metadata = through_triton
        self.jit.device_caches[device][0][key] = compiled
        return compiled

    def _launch(self, *words):
        words = (*words[:-1], *words[-1]) if isinstance(words[-1], tuple) else words
        self.launches.append(
            [id(w) if torch.is_tensor(w) else w for w in words if not hasattr(w, "calls") and w is not None]
        )

    def same(self, kernel, grid, *args, **kwargs):
        """Launches twice through veritune and once by Triton. Gives whether the second was direct."""
        kernel[grid](*args, **kwargs)
        before = self.by_triton
        compiled = kernel[grid](*args, **kwargs)
        is_direct = self.by_triton == before
        assert compiled is self.jit[grid](*args, **kwargs, **kernel.best_config.all_kwargs())
        assert self.launches[-3] == self.launches[-2] == self.launches[-1]
        return is_direct


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(triton.runtime.driver, "_active", machine)
    return machine


def tuned(machine, **options):
    return vt.autotune([triton.Config({"BLOCK": b}, **options) for b in (16, 32)], [])(machine.jit)


@pytest.mark.parametrize("target", [GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)], ids=str)
def test_each_specialisation_gets_its_own_binary(machine, target):
    machine.target, kernel, x = target, tuned(machine), torch.zeros(64)
    tensors = [x, x[1:], x[4:], x.half(), x[::2], None]
    numbers = [32, 33, 1, 0, -16, 2**31, 2**31 + 1, 2**63, True, 1.0, (1, 2), (16, 2)]
    for tensor, n in [*itertools.product(tensors, [32]), *itertools.product([x], numbers)]:
        assert machine.same(kernel, (3,), tensor, n, 0.5, "a")
    for mode in ["b", 2, 3, None, tl.float16, tl.float32, (1, 2), (1, 3)]:
        assert machine.same(kernel, lambda meta: (meta["n"] // meta["BLOCK"], meta["last"]), x, 64, 0.5, mode)
    assert machine.same(kernel, [1, 2, 3], scale=1.5, MODE=2, n=48, x=x, last=1)
    assert machine.same(kernel, [1, 2, 3], n=48, MODE=2, x=x, scale=1.5, last=1)
    for fusion in (True, False):
        assert machine.same(kernel, (1,), x, 48, 0.5, 2, enable_fp_fusion=fusion)


def test_a_new_length_and_a_new_stream_need_no_lookup_but_a_new_device_does(machine):
    kernel = tuned(machine)
    kernel[(1,)](torch.zeros(35), 35, 0.5, 1)
    machine.stream, before = 200, machine.by_triton
    kernel[(1,)](x := torch.zeros(37), 37, 2.5, 1)
    kernel[(1,)](x[::2], 19, 2.5, 1)
    kernel[(1,)](x[:9:2], 5, 2.5, 1)
    assert machine.by_triton == before + 1  # for the first strided view
    assert machine.same(kernel, (1,), x, 37, 2.5, 1)
    machine.device = 1
    assert machine.same(kernel, (1,), x, 37, 2.5, 1)


def test_a_hook_that_reshapes_a_descriptor_gets_the_binary_for_that_shape(machine):
    def reshape(args):
        args["x"].block_shape = [args["n"]]

    kernel, descriptor = tuned(machine, pre_hook=reshape), TensorDescriptor.from_tensor(torch.zeros(64), [4])
    for n in (16, 32, 16):
        for _ in range(2):
            descriptor.block_shape = [4]
            kernel[(1,)](descriptor, n, 0.5, 1)
        assert f"[{n}]" in str(machine.launches[-1])
        kernel[(1,)](descriptor, n, 0.5, 1)
        assert machine.same(kernel, (1,), descriptor, n, 0.5, 1)


def test_hooks_debugging_and_changed_globals_are_left_to_triton(machine, monkeypatch):
    kernel, call = tuned(machine), ((1,), torch.zeros(8), 8, 0.5, 1)
    assert machine.same(kernel, *call)
    original = triton.JITFunction.run
    for owner, name, value in [
        (knobs.runtime.launch_enter_hook, "calls", [print]),
        (knobs.runtime, "launch_exit_hook", print),
        (knobs.runtime, "debug", True),
        (machine.jit, "pre_run_hooks", [lambda *args, **kwargs: None]),
        (machine.jit, "device_caches", defaultdict(machine.jit.create_binder)),
        (triton.JITFunction, "run", lambda *args, **kwargs: original(*args, **kwargs)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not machine.same(kernel, *call)
        assert machine.same(kernel, *call)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        machine.same(kernel, *call)


def test_heuristics_below_choose_the_binary_on_every_launch(machine):
    below = triton.heuristics(
        {"MODE": lambda args: args["n"] // args["BLOCK"], "last": lambda args: args["scale"]}
    )
    kernel, x = vt.autotune(tuned(machine).configs, [])(below(machine.jit)), torch.zeros(8)
    for n, scale in 3 * [(32, 1), (48, 1), (32, 0.5), (32, 2.5)]:
        compiled = kernel[(1,)](x, n, scale)
        assert compiled is kernel.fn[(1,)](x, n, scale, **kernel.best_config.all_kwargs())
        assert machine.launches[-2] == machine.launches[-1]


def test_a_grid_function_is_remembered_only_while_all_that_it_reads_is_the_same(machine, monkeypatch):
    kernel, x, counter, sizes = tuned(machine), torch.zeros(8), itertools.count(1), [0]

    def launched(grid, n=64):
        kernel[grid](x, n, 0.5, 1)
        return machine.launches[-1][0]

    def over(rows):
        return lambda meta: (min(triton.cdiv(rows + meta["n"], meta["BLOCK"]), MOST),)

    assert [launched(over(rows), n) for rows, n in 2 * [(0, 64), (16, 64), (16, 32)]] == 2 * [4, 5, 3]
    monkeypatch.setitem(globals(), "MOST", 2)
    assert launched(over(0)) == 2
    assert [launched(lambda meta: (next(counter),)) for _ in range(3)] == [1, 2, 3]
    for grid in [lambda meta: (sizes[0],), lambda meta: (x.numel(),), lambda meta: (len(meta["x"]),)]:
        for size in (3, 4, 3):
            sizes[0] = len(x.resize_(size))
            assert launched(grid) == size
