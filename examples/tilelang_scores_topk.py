"""TileLang: each query's k best keys, without writing the scores to memory. Swept at k=8 and k=16.

pip install '.[tilelang]'
python examples/tilelang_scores_topk.py
"""

import tilelang
import tilelang.language as T
import torch

import veritune as vt


# Each thread keeps the best of one row, so the threads must not be split into producers and consumers.
@tilelang.jit(out_idx=[2, 3], pass_configs={"tl.disable_warp_specialized": True})
def program(dim, k, dtype, block_m, block_n, threads):
    rows, cols = T.dynamic("rows"), T.dynamic("cols")  # So one binary serves a whole bucket.

    @T.prim_func
    def scores_topk(
        queries: T.Tensor((rows, dim), dtype),
        keys: T.Tensor((cols, dim), dtype),
        values: T.Tensor((rows, k), T.float32),
        indices: T.Tensor((rows, k), T.int32),
    ):
        with T.Kernel(T.ceildiv(rows, block_m), threads=threads) as block:
            query_tile = T.alloc_shared((block_m, dim), dtype)
            key_tile = T.alloc_shared((block_n, dim), dtype)
            product = T.alloc_fragment((block_m, block_n), T.float32)
            scores = T.alloc_shared((block_n, block_m), T.float32)
            best = T.alloc_local((k + 1,), T.float32)  # The last slot is for swaps.
            columns = T.alloc_local((k + 1,), T.int32)
            thread = T.get_thread_binding()

            for slot in T.unroll(k):
                best[slot] = -T.infinity(T.float32)
                columns[slot] = -1
            T.copy(queries[block * block_m, 0], query_tile)
            for tile in T.serial(T.ceildiv(cols, block_n)):
                T.copy(keys[tile * block_n, 0], key_tile)
                T.clear(product)
                T.gemm(query_tile, key_tile, product, transpose_B=True)
                for i, j in T.Parallel(block_m, block_n):
                    scores[j, i] = product[i, j]
                T.sync_threads()
                if thread < block_m:
                    for j in T.serial(block_n):
                        if tile * block_n + j < cols and scores[j, thread] > best[k - 1]:
                            best[k - 1] = scores[j, thread]
                            columns[k - 1] = tile * block_n + j
                            for step in T.unroll(k - 1):
                                if best[k - 1 - step] > best[k - 2 - step]:
                                    best[k] = best[k - 1 - step]
                                    best[k - 1 - step] = best[k - 2 - step]
                                    best[k - 2 - step] = best[k]
                                    columns[k] = columns[k - 1 - step]
                                    columns[k - 1 - step] = columns[k - 2 - step]
                                    columns[k - 2 - step] = columns[k]
                T.sync_threads()

            if thread < block_m and block * block_m + thread < rows:
                for written in T.unroll(k):
                    values[block * block_m + thread, written] = best[written]
                    indices[block * block_m + thread, written] = columns[written]

    return scores_topk


def all_scores(queries, keys, k):
    return queries.float() @ keys.float().T


def reference(queries, keys, k):
    values, indices = all_scores(queries, keys, k).topk(k)
    return values, indices.int()


def inputs(rows, cols, dim, k, dtype, device):
    if cols < k:
        raise vt.NotApplicable("there are fewer keys than k")
    return *(torch.randn(count, dim, dtype=dtype, device=device) for count in (rows, cols)), k


@vt.tunable(
    space={"block_m": [64, 128], "block_n": [32, 64, 128], "threads": [128, 256]},
    shape=lambda queries, keys, k: {"rows": len(queries), "cols": len(keys), "dim": keys.shape[1], "k": k},
    buckets={"rows": "pow2", "cols": "pow2", "dim": "exact", "k": "exact"},
    inputs=inputs,
    reference=reference,
    compare=vt.compare_topk(all_scores, ordered=True),
)
def scores_topk(queries, keys, k, *, config):
    dtype = str(queries.dtype).removeprefix("torch.")
    return tuple(program(keys.shape[1], k, dtype, **config)(queries, keys))


WORKLOADS = [{"rows": 4096, "cols": 4096, "dim": 64, "k": k} for k in (8, 16)]

if __name__ == "__main__":
    for result in vt.tune(scores_topk, WORKLOADS, dtype="float16", exhaustive=True):
        print(result)
