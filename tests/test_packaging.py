"""Installed outside the checkout, the package runs the main job."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from programs import ROOT, forked, python
from servers import RedisServer

PIP = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
SERVE = """
import sys, torch, veritune.kernels
assert veritune.kernels.__file__.startswith(sys.argv[1])
queries, keys = torch.randn(2, 1, 16, 1, 16, device="cuda" if torch.cuda.is_available() else "cpu")
veritune.kernels.qk_topk(queries, keys, 4)
print(veritune.kernels.qk_topk.lookup(queries, keys, 4).entry.id)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_tunes_into_redis_and_serves_from_it(tmp_path, source):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    if source == "wheel":
        built = python("-m", "build", "--no-isolation", checkout)  # By way of the sdist.
        assert built.returncode == 0, built.stderr
        [package] = (checkout / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
        package = f"git+{checkout.as_uri()}"
    installed = python(*PIP, site, package)
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(checkout)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "veritune"}
    assert (site / "veritune/py.typed").exists()
    bundles = sorted(path.relative_to(ROOT) for path in ROOT.glob("kernels/bundle/*.json"))
    assert bundles and all(
        (site / "veritune" / file).read_bytes() == (ROOT / file).read_bytes() for file in bundles
    )
    for folder in ("tuner/service/page/templates", "tuner/service/page/assets"):
        assert sorted(os.listdir(site / "veritune" / folder)) == sorted(os.listdir(ROOT / folder))

    with RedisServer(tmp_path) as server:
        environment = {
            "VERITUNE_DB": server.url,
            "TRITON_INTERPRET": None if torch.cuda.is_available() else "1",
        }
        ahead = f"import sys; sys.path.insert(0, {str(site)!r})\n"
        command = ahead + (site / "bin/veritune").read_text()
        words = ["tune", "qk_topk", "B=1", "L=16", "S=16", "H=1", "D=16", "k=4", "--trials", "2", "--json"]
        tuned = forked("-c", command, *words, env=environment, cwd=tmp_path)
        assert tuned.returncode == 0, tuned.stderr
        served = forked("-c", ahead + SERVE, site, env=environment, cwd=tmp_path)
        reported = forked("-c", command, "report", "page.html", env=environment, cwd=tmp_path)
    assert reported.returncode == 0, reported.stderr
    assert "within 2% of it" in (tmp_path / "page.html").read_text()
    assert served.stdout.strip() == json.loads(tuned.stdout)[0]["entry"]["id"], served.stderr
