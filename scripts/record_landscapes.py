"""Records every config of several kernels, for `veritune replay`. Needs a GPU.

python scripts/record_landscapes.py FOLDER

The two files for reduce in benchmarks/landscapes/ come from a plainer kernel, without UNROLL or last_block.
"""

import sys
import tempfile
from pathlib import Path

import veritune as vt


def main(folder: Path) -> None:
    vt.prestart()
    from baselines.more_kernels import attention, softmax, transpose
    from veritune.kernels import reduce
    from veritune.storage.formats.recording import write_recording

    jobs: dict[vt.Kernel, list[dict[str, int]]] = {
        softmax: [{"rows": 8192, "cols": 4096}, {"rows": 65536, "cols": 256}, {"rows": 256, "cols": 65536}],
        transpose: [{"rows": 8192, "cols": 8192}, {"rows": 1024, "cols": 2048}, {"rows": 262144, "cols": 48}],
        attention: [
            {"heads": 16, "length": 2048},
            {"heads": 64, "length": 256},
            {"heads": 2, "length": 4096},
        ],
        reduce: [{"outer": 1, "n": 16384, "inner": 4096}, {"outer": 1, "n": 4096, "inner": 1024}],
    }
    with tempfile.TemporaryDirectory() as scratch:
        for kernel, shapes in jobs.items():
            results = vt.tune(kernel, shapes, dtype="bfloat16", exhaustive=True, db=f"{scratch}/record.db")
            for shape, result in zip(shapes, results, strict=True):
                file = folder / f"{kernel.name}_{'x'.join(map(str, shape.values()))}.csv"
                write_recording(file, result.trials)
                print(f"{file.name}: {len(result.trials)} configs, {len(result.rejected)} rejected", end=" ")
                print(*[trial.reason for trial in result.rejected[:1]])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
