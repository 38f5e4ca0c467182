"""`--gpus` selects among the devices that a scheduler has made visible."""

import pytest

from kan_store.settings import Settings
from tests.support.cluster import find_training_child
from tests.support.deployment import Deployment
from worker.gpus import resolve_gpus
from worker.slot import open_slots

UUIDS = ["GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f"]


@pytest.mark.parametrize(
    ("option", "visible_devices", "expected"),
    [
        ("", "3", []),
        ("", "", []),
        ("2, 0", None, ["2", "0"]),
        (UUIDS[0], None, UUIDS[:1]),
        ("0,1", "6,3", ["6", "3"]),
        ("1", ",".join(UUIDS), UUIDS[1:]),
        (UUIDS[1], ",".join(UUIDS), UUIDS[1:]),
        ("0,0", "5", ["5", "5"]),
    ],
)
def test_gpus_index_into_visible_devices(option, visible_devices, expected):
    assert resolve_gpus(option, visible_devices) == expected


@pytest.mark.parametrize(
    ("option", "visible_devices"),
    [
        *((option, None) for option in ("all", "0,", "-1", "cuda:0", "0 1")),
        *(("0", hidden) for hidden in ("", "-1", "NoDevFiles")),
        ("2", "2,3"),
        ("1", "0,-1,1"),
        (UUIDS[0], UUIDS[1]),
    ],
)
def test_invalid_or_invisible_gpu_is_rejected(option, visible_devices):
    with pytest.raises(ValueError, match=r"--gpus|CUDA_VISIBLE_DEVICES"):
        resolve_gpus(option, visible_devices)


def test_child_receives_the_schedulers_device(tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.store.migrate()
        worker = deployment.start("worker", "--gpus", "1", CUDA_VISIBLE_DEVICES="6,3")
        assert find_training_child(worker).environ()["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.parametrize(("gpus", "expected"), [(["0"], 32), ([], 1)])
def test_only_gpu_slots_batch_by_default(gpus, expected):
    (slot,) = open_slots(Settings(slots=1), gpus)
    slot.close()
    assert slot.max_run_count == expected
