import json
import signal

import pynvml
import pytest
import torch
from fleets import Fleet

import veritune as vt
from veritune.tuner.scope.devices import mig_slice
from veritune.tuner.service.worker import slots


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(slots, "installed_gpus", lambda: 4)
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("visible", "gpus", "taken"),
    [
        (None, "all", ["0", "1", "2", "3"]),
        (None, "0,2", ["0", "2"]),
        ("3,1", "all", ["3", "1"]),
        ("3,1", "1", ["1"]),
        ("GPU-ab,2,-1,0", "all", ["GPU-ab", "2"]),
    ],
)
def test_gpus_are_numbered_as_torch_sees_them(four_gpus, monkeypatch, visible, gpus, taken):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots.slots_for(gpus, None)] == taken


@pytest.mark.parametrize(
    ("hip", "taken"), [(None, {"CUDA_VISIBLE_DEVICES": "3"}), ("7.0", {"HIP_VISIBLE_DEVICES": "2"})]
)
def test_amds_variable_counts_only_on_amd(four_gpus, monkeypatch, hip, taken):
    monkeypatch.setattr(slots, "_nvidia_gpus", list)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    assert [slot.environment for slot in slots.slots_for("all", None)] == [taken]


def test_a_mig_slice_is_a_device_of_its_own(monkeypatch):
    def refuse(code):
        raise pynvml.NVMLError(code)

    slices = {0: "MIG-a", 2: "MIG-b"}
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": ["GPU-split", "GPU-whole"].__getitem__,
        "DeviceGetUUID": str,
        "DeviceGetMigMode": lambda gpu: [1, 1] if "split" in gpu else refuse(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetMaxMigDeviceCount": lambda gpu: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda _, at: (
            slices.get(at) or refuse(pynvml.NVML_ERROR_NOT_FOUND)
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    seen = []
    for slot in slots.slots_for("all", None):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name := slot.environment["CUDA_VISIBLE_DEVICES"])
        seen.append((name, mig_slice(torch.device(slot.device))))
    assert seen == [("MIG-a", "MIG-a"), ("MIG-b", "MIG-b"), ("GPU-whole", None)]


@pytest.mark.parametrize(
    ("visible", "gpus", "device", "said"),
    [
        ("", "all", None, "no GPU here with CUDA_VISIBLE_DEVICES="),
        ("3,1", "2", None, "no GPU 2: this machine has 2 GPUs"),
        ("0", "0,0", None, "twice"),
        ("0", "some", None, "as in 0,2"),
        ("0", "all", "cpu", "cannot be given with"),
        ("0", None, "H200", "Use cpu, cuda or cuda:N"),
    ],
)
def test_a_device_that_is_not_there_is_refused(four_gpus, monkeypatch, visible, gpus, device, said):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(vt.InputError, match=said):
        slots.slots_for(gpus, device)


@pytest.mark.slow
def test_tune_spreads_workloads_over_devices_with_no_queue(tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch) as fleet:
        fleet.server.stop()
        fleet.hold()
        options = ["--gpus", "cpu,cpu", "--db", tmp_path / "local.db", "--json"]
        tune = fleet.start("tune", f"{fleet.file}:held", "n=13,4,16,64,256", *options)
        fleet.await_holding(4)
        fleet.await_holding(16)  # Both at once.
        fleet.release()
        assert tune.wait(120) == 1 and fleet.family(tune) == []
    printed = tune.log.read_text()
    declined, *results = json.loads(printed[printed.index("[\n") :])
    assert declined["winner"] is None and "it is unlucky" in declined["notes"][0]
    assert [(each["shape"]["n"], len(each["trials"])) for each in results] == [
        (4, 2),
        (16, 2),
        (64, 2),
        (256, 2),
    ]
    stored = vt.Database(tmp_path / "local.db").entries()
    assert {entry.id for entry in stored} == {result["entry"]["id"] for result in results}


@pytest.mark.slow
def test_ctrl_c_stores_the_best_so_far(tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch) as fleet:
        fleet.hold()
        tune = fleet.start("tune", f"{fleet.file}:held", "n=4,16", "--gpus", "cpu")
        fleet.await_holding(4)
        tune.send_signal(signal.SIGINT)
        assert tune.wait(120) == 130 and fleet.family(tune) == []
        assert [(entry.shape, entry.config) for entry in fleet.database.entries()] == [
            ({"n": 4}, {"way": "slow"})
        ]
