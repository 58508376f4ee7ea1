"""What the owner of an autotuned kernel is told, by what is made for declared ones."""

import json

import pytest
import torch
from programs import load
from serving import winner
from typer.testing import CliRunner

import veritune as vt
from veritune.storage.errors import InputError
from veritune.tuner.autotune.kernel import Launch, stored_config, unpruned_kernel
from veritune.tuner.cli.app import app

pytestmark = pytest.mark.triton
SOURCE = """
    import triton, triton.language as tl, veritune as vt

    @vt.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], ["n"], name="filling")
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), BLOCK, tl.arange(0, BLOCK) < n)
"""


@pytest.fixture
def fill(tmp_path):
    return load(tmp_path / "autotuned_fill.py", SOURCE).fill


def command(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def store_winner(db, fill, out, **scope):
    kernel = unpruned_kernel(fill)
    db.add([winner(kernel, stored_config(fill.configs[1]), out, 8, kwargs={"grid": Launch(print)}, **scope)])


def test_explain_names_the_config_that_a_launch_runs(db, fill, device, tmp_path):
    store_winner(db, fill, out := torch.zeros(8, device=device))
    fill[(1,)](out, 8)
    answers = json.loads(command("explain", f"{tmp_path}/autotuned_fill.py:fill", "n=8,9", "--json").stdout)
    assert [(each["source"], each["config"]["BLOCK"]) for each in answers] == [
        ("exact", out[0]),
        ("default", 16),
    ]


def test_after_an_upgrade_every_road_leads_to_the_command_that_tunes(db, fill, device, tmp_path):
    store_winner(db, fill, out := torch.zeros(8, device=device), compiler="triton 1.0.0")
    address, way_out = f"{tmp_path}/autotuned_fill.py:fill", "veritune run --tune"
    with pytest.warns(vt.MissWarning, match=f"other Triton version.*{way_out}") as caught:
        fill[(1,)](out, 8)
    assert caught[0].filename == __file__ and "veritune verify" not in str(caught[0].message)
    assert "1 stale entry" in command("list", address).stderr
    for job in (vt.verify, vt.warmup, lambda kernel: vt.tune(kernel, [{"n": 8}])):
        with pytest.raises(InputError, match=f"fill is autotuned.*after an upgrade.*{way_out}"):
            job(fill)
    with pytest.raises(InputError, match=way_out):
        command("tune", address, "--misses", "--dry-run")


def test_a_bundle_serves_an_autotuned_kernel(db, fill, device, tmp_path):
    store_winner(other := vt.Database(tmp_path / "other.db"), fill, out := torch.zeros(8, device=device))
    other.export(tmp_path / "tuned.json")
    vt.autotune(fill.configs, ["n"], name="filling", bundled=tmp_path / "tuned.json")(fill.fn)[(1,)](out, 8)
    assert out[0] == 32
    source = SOURCE.replace('name="filling"', f'name="filling", bundled="{tmp_path}/tuned.json"')
    listed = command(
        "list", f"{load(tmp_path / 'shipping_fill.py', source).__file__}:fill", "--bundled", "--json"
    )
    assert [each["config"]["BLOCK"] for each in json.loads(listed.stdout)] == [32]
