"""CUDA C++ through CuPy: a sum across blocks, which a config finishes by atomics or by a second launch.

pip install '.[cuda]'
python examples/cuda_sum.py
"""

import functools

import cupy
import numpy as np
import torch

import veritune as vt

SOURCE = r"""
// Each block sums its share of x. It adds that to out[0], or else writes it to its own slot of out.
template <bool ATOMIC>
__global__ void __launch_bounds__(THREADS) block_sums(const float* x, float* out, long long n) {
    float sum = 0;
    const long long stride = (long long)gridDim.x * THREADS;
    for (long long first = blockIdx.x * THREADS + threadIdx.x; first < n; first += ITEMS * stride) {
        float loaded[ITEMS];
        #pragma unroll
        for (int i = 0; i < ITEMS; ++i) loaded[i] = first + i * stride < n ? x[first + i * stride] : 0.0f;
        #pragma unroll
        for (int i = 0; i < ITEMS; ++i) sum += loaded[i];
    }

    __shared__ float of_warp[THREADS / 32];
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(0xffffffff, sum, lanes);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warp[warp];
        if (ATOMIC) atomicAdd(out, sum);
        else out[blockIdx.x] = sum;
    }
}
"""


@functools.cache
def compiled(threads, items):
    names = "block_sums<true>", "block_sums<false>"
    options = f"-DTHREADS={threads}", f"-DITEMS={items}"
    module = cupy.RawModule(code=SOURCE, options=options, name_expressions=names)
    return [module.get_function(name) for name in names]


@vt.tunable(
    space={
        "threads": [128, 256, 512, 1024],
        "items": [1, 2, 4, 8],
        "blocks": [128, 256, 512, 1024],
        "finish": ["atomics", "launch"],
    },
    shape=lambda x: {"n": len(x)},
    buckets="pow2",
    inputs=lambda n, device: (torch.rand(n, device=device),),
    reference=lambda x: x.sum(0, keepdim=True),
)
def total(x, *, config):
    add, write = compiled(config["threads"], config["items"])

    def launch(function, blocks, terms, out):
        # CuPy has a current stream of its own, so it is given torch's.
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            function(
                (blocks,), (config["threads"],), (terms.data_ptr(), out.data_ptr(), np.int64(len(terms)))
            )
        return out

    if config["finish"] == "atomics":
        return launch(add, config["blocks"], x, x.new_zeros(1))
    partial = launch(write, config["blocks"], x, x.new_empty(config["blocks"]))
    return launch(write, 1, partial, x.new_empty(1))


WORKLOADS = [{"n": 1 << 24}]

if __name__ == "__main__":
    for result in vt.tune(total, WORKLOADS):
        print(result)
