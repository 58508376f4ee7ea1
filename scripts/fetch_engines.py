"""Takes the source of vLLM's and SGLang's Triton kernels and table loaders out of their wheels, for tests.

    python scripts/fetch_engines.py

It makes a light package of each in .venv/engines, in which tests/support/light_engines.py stands in for every
other module. So the tests need none of the engines' dependencies. The wheels are fetched once.
"""

import fnmatch
import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

_MOE = "model_executor/layers/fused_moe"
_LOADER = "srt/layers/moe/moe_runner/triton_utils"
RELEASES = {"vllm": "0.36.0", "sglang": "1.0.1"}
FILES = {
    "vllm": [
        *("envs.py", "utils/math_utils.py", "utils/platform_utils.py"),
        *(f"{_MOE}/{name}.py" for name in ("config", "fused_moe", "moe_align_block_size")),
        f"{_MOE}/configs/*.json",
        "model_executor/layers/quantization/utils/fp8_utils.py",
        "model_executor/layers/quantization/utils/configs/*.json",
    ],
    "sglang": [
        *("kernels/numerics.py", "kernels/ops/quantization/fp8_utils.py"),
        *("kernels/ops/moe/fused_moe_triton_kernels.py", "kernels/ops/gemm/fp8_kernel.py"),
        "kernels/ops/gemm/configs/*.json",
        *(f"{_LOADER}/{name}.py" for name in ("__init__", "fused_moe_triton_config", "moe_align_block_size")),
        f"{_LOADER}/configs/*.json",
    ],
}
_INIT = """import light_engines

__version__ = "{version}"
light_engines.stand_in_for(__name__)
"""
_DOWNLOAD = [
    "-m",
    "pip",
    "download",
    "--quiet",
    "--disable-pip-version-check",
    "--no-deps",
    "--only-binary=:all:",
]
_DOWNLOAD += ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_34_x86_64"]


def fetch(engine: str) -> Path:
    """The folder to put on `sys.path`."""
    version = RELEASES[engine]
    stamp = hashlib.sha256(repr([FILES[engine], _INIT]).encode()).hexdigest()[:8]
    folder = Path(__file__).parents[1] / ".venv" / "engines" / f"{engine}-{version}-{stamp}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        subprocess.run([sys.executable, *_DOWNLOAD, "--dest", work, f"{engine}=={version}"], check=True)
        [wheel], site = Path(work).glob("*.whl"), Path(work, "site")
        with zipfile.ZipFile(wheel) as archive:
            for pattern in FILES[engine]:
                names = fnmatch.filter(archive.namelist(), f"{engine}/{pattern}")
                archive.extractall(site, names or [f"{engine}/{pattern}"])  # One that is missing raises.
        (site / engine / "__init__.py").write_text(_INIT.format(version=version))
        try:
            site.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another test process was first.
                raise
    return folder


if __name__ == "__main__":
    for name in RELEASES:
        fetch(name)
