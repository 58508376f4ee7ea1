"""The CUDA toolkit's compilers, which other languages hand their code to. Scopes name them too."""

import contextlib
import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from veritune.storage import settings
from veritune.tuner.compilers.protocol import Compiler

# The CUDA errors of a launch that asks too much: invalid value, invalid configuration, out of resources.
REFUSED_LAUNCHES = (1, 9, 701)
TOO_MUCH = "the launch was refused, as one is that needs too much shared memory or too many threads"


class Nvcc(Compiler):
    """The compiler of TileLang's output, and of the CUDA in torch's extensions."""

    name, title, is_tool = "nvcc", "CUDA", True

    def version(self, *, on_cpu: bool) -> str:
        return "" if on_cpu else _nvcc_version(settings.cuda_home())


class Nvrtc(Compiler):
    """CuPy's compiler. Only CuPy knows which copy it loads, so it has no version before that import."""

    name, title, is_tool = "nvrtc", "NVRTC", True

    def version(self, *, on_cpu: bool) -> str:
        if not on_cpu and "cupy" in sys.modules:
            with contextlib.suppress(RuntimeError):  # It is not installed.
                return "nvrtc {}.{}".format(*sys.modules["cupy"].cuda.nvrtc.getVersion())
        return ""


NVCC, NVRTC = Nvcc(), Nvrtc()


def first_error(output: str) -> str | None:
    """The first error in what a C++ compiler or ptxas printed, without the folder of its file."""
    found = re.search(
        r"^(?:/[^\n:(]*/|\S*/)?(\S*[:)] (?:\w+ )?error[: ].*|(?:ptxas|nvcc) (?:error|fatal).*)", output, re.M
    )
    return found and re.sub(r"^[0-9a-f]{32,}(\.cubin)?", "kernel", " ".join(found[1].split()))


@functools.cache
def _nvcc_version(home: str | None) -> str:
    """It looks where torch and TileLang do, in their order."""
    wheels = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    places = [Path(home, "bin/nvcc")] if home else ["nvcc", *wheels, "/usr/local/cuda/bin/nvcc"]
    for nvcc in filter(None, map(shutil.which, map(str, places))):
        printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        if found := re.search(r", V(\d[\d.]*)", printed):
            return f"nvcc {found[1]}"
    return ""
