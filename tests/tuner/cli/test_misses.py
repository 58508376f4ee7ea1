"""From a program that misses to one that hits."""

import json

import pytest
import torch
from programs import forked, load, write
from typer.testing import CliRunner

import veritune as vt
from veritune.kernels import reduce
from veritune.storage.records import Miss
from veritune.tuner.cli.app import app
from veritune.tuner.lookup.serving import flush_misses

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
KERNEL = """
import torch
import veritune as vt

@vt.tunable(
    space={"step": [16, 64]},
    shape=lambda x: {"rows": x.shape[0], "cols": x.shape[1]},
    buckets={"rows": "pow2"},
    inputs=lambda rows, cols, dtype, device: (torch.randn(rows, cols, dtype=dtype, device=device),),
    reference=lambda x, negate=False: -x if negate else x + 0,
)
def signed(x, negate=False, *, config):
    return torch.cat([-part if negate else part for part in x.split(config["step"])])

CALLS = [(torch.ones(4, 8),)] * 3 + [(torch.ones(3, 8),)] + [(torch.ones(9, 4)[1:].T, True)] * 2
"""


def command(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout) if "--json" in words else done.stdout, done.stderr


@pytest.mark.slow
def test_what_a_program_missed_is_listed_tuned_and_then_served(tmp_path):
    module = load(tmp_path / "served.py", KERNEL)
    address = f"{module.__file__}:signed"
    serve = "from served import *\nfor call in CALLS: signed(*call)"
    assert forked("-c", serve, cwd=tmp_path).returncode == 0

    _, listed, _ = command("misses", "--json")
    assert [(each["count"], each["shape"]["rows"]) for each in listed] == [(3, 4), (2, 4), (1, 3)]
    _, table, said = command("misses", "signed")
    assert "negate: true, x: order=1,0" in table and "veritune tune served:signed --misses" in said
    status, answer, _ = command("explain", address, "rows=4", "cols=8", "--device", "cpu", "--json")
    assert (status, answer["source"]) == (1, "default")

    status, results, _ = command("tune", address, "--misses", "--json")
    assert (status, len(results)) == (0, 2)
    assert {module.signed.lookup(*call).source for call in module.CALLS} == {"exact"}
    assert command("misses", "--json")[1] == []
    assert command("misses", "--all")[1].count("tuned since") == 3
    assert command("explain", address, "rows=3", "cols=8", "--device", "cpu")[0] == 0
    assert "no such bucket" in command("explain", address, "rows=5", "cols=8", "--device", "cpu")[1]


def test_a_database_cannot_make_a_machine_import_code(db, tmp_path):
    module = load(tmp_path / "served.py", KERNEL)
    module.signed(torch.ones(4, 8))
    flush_misses()
    trap = write(tmp_path / "a b.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = db.miss_records()[0].model_dump()
    elsewhere = record["scope"] | {"device": "NVIDIA H200"}
    db.add(
        [
            Miss(**record | {"address": f"{trap}:signed", "created": "9"}),
            Miss(**record | {"scope": elsewhere}),
        ]
    )

    status, _, said = command("tune", "--misses", "--dry-run")
    assert f"veritune tune '{trap}:signed' --misses" in said and "1 missed shape on NVIDIA H200" in said
    assert (status, (tmp_path / "ran").exists()) == (0, False)
    with pytest.raises(vt.InputError, match="takes no SIZES"):
        command("tune", "signed", "rows=4", "--misses")


@pytest.mark.triton
def test_built_in_kernels_need_no_name(device):
    reduce(torch.ones(4, 8, device=device).T, 0, "amax", keepdim=True)
    flush_misses()
    _, [miss], _ = command("tune", "--misses", "--dry-run", "--json")
    assert (miss["kernel"], miss["shape"]["op"]) == ("reduce", "amax")
