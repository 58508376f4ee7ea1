"""Ordinary users of fla and Liger, forward and backward. They know nothing of veritune.

    python scripts/library_programs.py NAME ... [--ahead] [--tokens T] [--head-size D]

It needs a GPU, and `pip install --no-deps fla-core flash-linear-attention liger-kernel einops transformers`.
Run it bare, or under `veritune run`. For each program it prints a line of JSON, with the seconds of the first
call and the microseconds of a later step.
"""

import argparse
import contextlib
import functools
import importlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
import triton
from triton.runtime import Autotuner, JITFunction

B, T, H, D = 4, 4096, 16, 128


def randn(*sizes, dtype=torch.bfloat16):
    return torch.randn(*sizes, device="cuda", dtype=dtype)


def unit(*sizes):
    return F.normalize(randn(*sizes), dim=-1)


def log_decay(*sizes):
    return F.logsigmoid(randn(*sizes, dtype=torch.float32) + 3)


def both_ways(name, *inputs):
    """A step that calls the function of this dotted name, and returns its first output and its gradients."""
    module, _, attribute = name.rpartition(".")
    function = getattr(importlib.import_module(module), attribute)
    function, seeds = getattr(function, "apply", function), []
    leaves = [each.requires_grad_() for each in inputs if torch.is_tensor(each) and each.is_floating_point()]

    def step():
        output = function(*inputs)
        output = output[0] if isinstance(output, tuple) else output
        seeds[:] = seeds or [torch.randn_like(output)]
        return [output, *torch.autograd.grad(output, leaves, seeds, allow_unused=True)]

    return step


def attention(name, *more):
    return both_ways(f"fla.ops.{name}", unit(B, T, H, D), unit(B, T, H, D), randn(B, T, H, D), *more)


def allow_gated_backward():
    """fla refuses some backward passes on Hopper before Triton 3.7.1, which miscompiles certain configs."""
    importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True


def gdn():
    allow_gated_backward()
    return attention("gated_delta_rule.chunk_gated_delta_rule", log_decay(B, T, H), randn(B, T, H).sigmoid())


def simple_gla():
    allow_gated_backward()
    return attention("simple_gla.chunk_simple_gla", log_decay(B, T, H))


def delta():
    return attention("delta_rule.chunk_delta_rule", randn(B, T, H).sigmoid())


def delta_with_every_warp_count():
    """fla leaves this kernel only two warps on Hopper, because four are miscompiled."""
    tuner = importlib.import_module("fla.ops.delta_rule.wy_fast").prepare_wy_repr_bwd_kernel.fn
    tuner.configs = [triton.Config({}, num_warps=w, num_stages=s) for w in (2, 4, 8) for s in (2, 3, 4)]
    return delta()


def comba():
    allow_gated_backward()
    return attention("comba.chunk_comba", unit(B, T, H, D), log_decay(B, T, H), randn(B, T, H).sigmoid())


def comba_in_tiles_of_64():
    """fla once used these tiles on Hopper, where its gated backward pass was miscompiled for them."""
    importlib.import_module("fla.ops.common.chunk_o").check_shared_mem = lambda arch, _: arch == "ada"
    return comba()


def model():
    """The loss and gradients of a language model with two Gated DeltaNet blocks."""
    from fla.layers import GatedDeltaNet
    from fla.modules import FusedCrossEntropyLoss, GatedMLP, RMSNorm

    allow_gated_backward()
    width, words, loss_of = 1024, 32000, FusedCrossEntropyLoss()
    embedding, head = torch.nn.Embedding(words, width), torch.nn.Linear(width, words)
    mixers = [GatedDeltaNet(width, expand_v=1, head_dim=D, num_heads=8) for _ in range(2)]
    layers = [layer for mixer in mixers for layer in (mixer, GatedMLP(width, hidden_ratio=4))]
    norms = [RMSNorm(width) for _ in layers]
    whole = torch.nn.ModuleList([embedding, head, *layers, *norms]).to("cuda", torch.bfloat16)
    tokens = torch.randint(words, (B, T // 2), device="cuda")

    def step():
        x = embedding(tokens)
        for norm, layer in zip(norms, layers, strict=True):
            y = layer(norm(x))
            x = x + (y[0] if isinstance(y, tuple) else y)
        loss = loss_of(head(x).flatten(0, 1), tokens.roll(-1, 1).flatten())
        return [loss, *torch.autograd.grad(loss, list(whole.parameters()))]

    return step


def offer_launch_options():
    """Liger tunes few of its kernels, so this has Triton tune each one's warps, stages and registers."""
    grid_of_options = [(2**w, stages, most) for w in range(6) for stages in (1, 3) for most in (None, 64)]
    configs = [triton.Config({}, num_warps=w, num_stages=s, maxnreg=r) for w, s, r in grid_of_options]
    tuned, plain = functools.cache(triton.autotune(configs, key=[])), JITFunction.__getitem__

    def with_options(jit, grid):
        def launch(*args, num_warps=None, num_stages=None, **kwargs):
            return tuned(jit)[grid](*args, **kwargs)

        is_offered = jit.fn.__module__.startswith("liger_kernel") and "num_warps" not in jit.arg_names
        return launch if is_offered else plain(jit, grid)

    JITFunction.__getitem__ = with_options


def liger(width=4096):
    from liger_kernel.ops import cross_entropy, layer_norm, rms_norm, rope, swiglu

    offer_launch_options()
    rows = 2 * T
    shapes = [(rows, width), (width,), (width,), (rows * 32, D), (D,), (rows, 14336), (rows, 14336)]
    shapes += [(2, rows // 2, 32, D), (2, rows // 2, 8, D), (rows // 4, 128256)]
    leaves = x, weight, bias, heads, head_weight, gate, up, q, k, logits = [
        randn(*shape).requires_grad_() for shape in shapes
    ]
    cos, sin, target = *randn(2, 1, rows // 2, D), torch.randint(128256, (rows // 4,), device="cuda")

    def step():  # Several of these ops work in place, so they get clones.
        outputs = [
            rms_norm.LigerRMSNormFunction.apply(x, weight, 1e-6),
            rms_norm.LigerRMSNormFunction.apply(heads, head_weight, 1e-6),
            layer_norm.LigerLayerNormFunction.apply(x, weight, bias, 1e-6),
            swiglu.LigerSiLUMulFunction.apply(gate.clone(), up.clone()),
            *rope.LigerRopeFunction.apply(q.clone().transpose(1, 2), k.clone().transpose(1, 2), cos, sin),
            cross_entropy.LigerCrossEntropyFunction.apply(logits.clone(), target, None)[0],
        ]
        return torch.autograd.grad(outputs, leaves, [torch.randn_like(each) for each in outputs])

    return step


def liger_ops(**ops):
    """A step of several of Liger's ops, each given as its module's name, its function and its inputs."""
    offer_launch_options()
    steps = [both_ways(f"liger_kernel.ops.{name}.{op}", *inputs) for name, (op, *inputs) in ops.items()]
    return lambda: [result for step in steps for result in step()]


def liger_norms(rows=1024, width=4000):
    return liger_ops(
        group_norm=("LigerGroupNormFunction", randn(8, 32, width), randn(32), randn(32), 32, 8, 1e-6),
        poly_norm=("LigerPolyNormFunction", randn(rows, width), randn(3), randn(1)[0]),
        softmax=("LigerSoftmaxFunction", randn(rows, width)),
        geglu=("LigerGELUMulFunction", randn(rows, width), randn(rows, width)),
    )


def liger_losses(rows=256, words=32000):
    def log_odds():
        return randn(rows, words, dtype=torch.float32).log_softmax(-1)

    return liger_ops(
        kl_div=("LigerKLDivLossFunction", log_odds(), log_odds().exp()),
        jsd=("LigerJSDFunction", log_odds(), log_odds()),
        tvd=("LigerTVDLossFunction", log_odds().exp(), log_odds().exp()),
    )


# Each makes its inputs, and returns its step.
PROGRAMS = {
    "gdn": gdn,
    "gla": lambda: attention("gla.chunk_gla", log_decay(B, T, H, D)),
    "delta": delta,
    "simple_gla": simple_gla,
    "rwkv6": lambda: attention("rwkv6.chunk_rwkv6", log_decay(B, T, H, D), randn(H, D)),
    "model": model,
    "l2norm": lambda: both_ways("fla.modules.norm.l2norm.l2norm", randn(B, 1024, 8, D)),
    "dyt": lambda: both_ways(
        "liger_kernel.ops.dyt.LigerDyTFunction", randn(2048, 4096), randn(1), randn(4096), randn(4096)
    ),
    "liger": liger,
    "liger_norms": liger_norms,
    "liger_losses": liger_losses,
    "liger_mlp": lambda: both_ways(
        "liger_kernel.ops.mlp.LigerMLPFunction", randn(2, 512, 256), *randn(2, 512, 256) / 16, randn(256, 512)
    ),
    "hgrn": lambda: both_ways("fla.ops.hgrn.chunk_hgrn", randn(B, T, 512), log_decay(B, T, 512)),
    "kda": lambda: attention("kda.chunk_kda", log_decay(B, T, H, D), randn(B, T, H).sigmoid()),
    "recurrent_gla": lambda: attention("gla.fused_recurrent_gla", log_decay(B, T, H, D)),
    "comba": comba,
    "comba_in_tiles_of_64": comba_in_tiles_of_64,
    "delta_with_every_warp_count": delta_with_every_warp_count,
}


def compile_ahead(step):
    """A baseline that checks nothing: it runs each kernel's first config while threads compile the others."""
    from triton.runtime._async_compile import AsyncCompileMode, active_mode

    mode, tune = AsyncCompileMode(ThreadPoolExecutor(os.cpu_count())), Autotuner.run

    def run(self, *args, **kwargs):
        token, self.nargs = active_mode.set(mode), dict(zip(self.arg_names, args, strict=False))
        try:
            configs = self.prune_configs(kwargs)
            for config in configs:
                self.fn.run(*args, **kwargs | {"warmup": True}, **config.all_kwargs())
            for config in configs:
                with contextlib.suppress(triton.OutOfResources):
                    return self.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            active_mode.reset(token)

    Autotuner.run = run
    step()
    for kernel in mode.future_kernels.values():
        kernel.result(ignore_errors=True)
    Autotuner.run = tune


def seconds_of(step, times=1):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(times):
        results = step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / times, results


def measure(name, ahead, wait):
    """`wait` is called before each measurement. The norms let two runs' results be compared."""
    torch.manual_seed(0)
    step = PROGRAMS[name]()
    wait()
    first_s, results = seconds_of(lambda: (ahead and compile_ahead(step)) or step())
    norms = [float(each.detach().float().norm()) for each in results if each is not None]
    wait()
    step_s = min(seconds_of(step, 10)[0] for _ in range(50))  # A busy host slows most rounds.
    return {"program": name, "first_call_s": first_s, "step_us": step_s * 1e6, "norms": norms}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=PROGRAMS)
    parser.add_argument("--ahead", action="store_true", help="compile in threads, and then let Triton tune")
    parser.add_argument("--wait", action="store_true", help="read a line before each measurement")
    parser.add_argument("--tokens", type=int, default=T, help="the length of the sequences")
    parser.add_argument("--head-size", type=int, default=D, help="some miscompiles show at only a few")
    options = parser.parse_args()
    T, D = options.tokens, options.head_size
    wait = functools.partial(input, "waiting\n") if options.wait else lambda: None
    for name in options.names:
        print(json.dumps(measure(name, options.ahead, wait)), flush=True)
