"""A CUDA convolution of 1,152 configs, as veritune and Kernel Tuner each tune it. Both compile with CuPy."""

import fcntl
import functools
from datetime import datetime
from typing import Any

import cupy
import numpy as np
import torch

import veritune as vt

SIZE, TAPS = 4096, 9
SPACE = {
    "block_size_x": [16, 32, 64, 128],
    "block_size_y": [1, 2, 4, 8, 16],
    "tile_x": [1, 2, 3, 4],
    "tile_y": [1, 2, 4, 8],
    "staged": [0, 1],
    "unrolled": [0, 1],
}
SOURCE = r"""
#define TAPS 9
#define WIDTH (block_size_x * tile_x)
#define HEIGHT (block_size_y * tile_y)

extern "C" __global__ void __launch_bounds__(block_size_x * block_size_y)
convolve(float* __restrict__ out, const float* __restrict__ image, const float* __restrict__ taps, int size) {
    const int left = blockIdx.x * WIDTH, top = blockIdx.y * HEIGHT, pitch = size + TAPS - 1;
    auto pixel = [&](int y, int x) {
        return image[min(top + y, pitch - 1) * pitch + min(left + x, pitch - 1)];
    };
#if staged
    __shared__ float tile[HEIGHT + TAPS - 1][WIDTH + TAPS - 1];
    for (int y = threadIdx.y; y < HEIGHT + TAPS - 1; y += block_size_y)
        for (int x = threadIdx.x; x < WIDTH + TAPS - 1; x += block_size_x) tile[y][x] = pixel(y, x);
    __syncthreads();
#define PIXEL(y, x) tile[y][x]
#else
#define PIXEL(y, x) pixel(y, x)
#endif
    float sums[tile_y][tile_x] = {};
    constexpr int columns_unrolled = unrolled ? TAPS : 1;
    #pragma unroll columns_unrolled
    for (int j = 0; j < TAPS; ++j)
        #pragma unroll
        for (int i = 0; i < TAPS; ++i)
            #pragma unroll
            for (int y = 0; y < tile_y; ++y)
                #pragma unroll
                for (int x = 0; x < tile_x; ++x)
                    sums[y][x] += taps[i * TAPS + j]
                        * PIXEL(threadIdx.y * tile_y + y + i, threadIdx.x + x * block_size_x + j);
    #pragma unroll
    for (int y = 0; y < tile_y; ++y)
        #pragma unroll
        for (int x = 0; x < tile_x; ++x) {
            const int row = top + threadIdx.y * tile_y + y, col = left + threadIdx.x + x * block_size_x;
            if (row < size && col < size) out[row * size + col] = sums[y][x];
        }
}
"""


@functools.cache
def compiled(*macros):
    return cupy.RawKernel(SOURCE, "convolve", tuple(f"-D{name}={value}" for name, value in macros))


def inputs(size, device="cuda"):
    return torch.rand(size + TAPS - 1, size + TAPS - 1, device=device), torch.rand(TAPS, TAPS, device=device)


def reference(image, weights):
    size = len(image) - TAPS + 1
    return sum(weights[i, j] * image[i : i + size, j : j + size] for i in range(TAPS) for j in range(TAPS))


@vt.tunable(
    space=SPACE,
    where=lambda config, shape: 32 <= config["block_size_x"] * config["block_size_y"] <= 1024,
    shape=lambda image: {"size": len(image) - TAPS + 1},
    inputs=inputs,
    reference=reference,
)
def kernel(image, weights, *, config):
    size, block = len(image) - TAPS + 1, (config["block_size_x"], config["block_size_y"])
    grid = -(-size // (block[0] * config["tile_x"])), -(-size // (block[1] * config["tile_y"]))
    out = image.new_empty(size, size)
    arguments = out.data_ptr(), image.data_ptr(), weights.data_ptr(), np.int32(size)
    compiled(*config.items())(grid, block, arguments)
    return out


def tune_with_peer(strategy: str, limit: float) -> tuple[dict[str, Any], str]:
    """With 100 trials, which is what its strategies take if they have a default."""
    from kernel_tuner import tune_kernel
    from kernel_tuner.observers import BenchmarkObserver

    class TakingTurns(BenchmarkObserver):
        """Keeps the strategies that run side by side from timing at the same moment."""

        def before_start(self):
            self.lock = open(__file__)  # noqa: SIM115
            fcntl.flock(self.lock, fcntl.LOCK_EX)

        def after_finish(self):
            self.lock.close()

        def get_results(self):
            return {}

    def with_whole_uuid(device, properties=cupy.cuda.runtime.getDeviceProperties):
        """CuPy ends a UUID at its first zero byte, and Kernel Tuner raises unless it has 16."""
        return (found := properties(device)) | {"uuid": found["uuid"][:16].ljust(16, b"\0")}

    cupy.cuda.runtime.getDeviceProperties = with_whole_uuid
    image, weights = inputs(SIZE)
    arrays = [each.cpu().numpy() for each in (torch.zeros(SIZE, SIZE), image, weights)]
    results, found = tune_kernel(
        *("convolve", SOURCE, (SIZE, SIZE), [*arrays, np.int32(SIZE)], SPACE),
        grid_div_x=["block_size_x", "tile_x"],
        grid_div_y=["block_size_y", "tile_y"],
        restrictions=["32 <= block_size_x * block_size_y <= 1024"],
        answer=[reference(image, weights).cpu().numpy(), None, None, None],
        atol=1e-3,
        lang="cupy",
        quiet=True,
        observers=[TakingTurns()],
        strategy=strategy,
        strategy_options={"max_fevals": 100, "time_limit": limit},
    )
    best = found["best_config"]
    last = max(datetime.fromisoformat(each["timestamp"]) for each in results)
    since_s = (last - datetime.fromisoformat(best["timestamp"])).total_seconds()
    remark = f"{len(results)} trials; it met its winner {since_s:.1f} s before the last"
    return {name: best[name] for name in SPACE}, remark
