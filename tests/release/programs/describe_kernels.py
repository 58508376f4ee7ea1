"""`describe_kernels.py MODULE REDIS_URL` prints each kernel's judge and job, and stores a miss for each call.

A miss holds its call's scope, and with that the kernel's fingerprint. Run it with VERITUNE_ON_MISS=error.
If RELEASED_SOURCE names a folder, the built-in kernels come from its `kernels`, and the rest is as installed.
"""

import contextlib
import importlib
import json
import os
import sys

from internals import judge_of

import veritune as vt

if folder := os.environ.get("RELEASED_SOURCE"):
    assert "veritune.kernels" not in sys.modules
    vt.__path__.insert(0, folder)
module = importlib.import_module(sys.argv[1])
kernels = {kernel.name: {"judge": judge_of(kernel)} for kernel in module.CALLS}
for kernel, sizes in module.SIZES.items():
    [job] = vt.submit(kernel, [sizes], device="H200", db=sys.argv[2])
    kernels[kernel.name]["job"] = job.id
for kernel, calls in module.CALLS.items():
    for call in calls:
        with contextlib.suppress(vt.MissError):
            kernel(*call.args, **call.kwargs)
print(json.dumps(kernels))
