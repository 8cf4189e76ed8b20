"""What can be said of NVMe drives without one. test/guest/test_nvme.py has the rest."""

import os
import subprocess

import pytest

from harness.daemon import ROOT, DaemonError, RpcError
from harness.host import restart_from_saved

NOWHERE = "fffe:ff:1f.7"


def attach_error(daemon, **params):
    with pytest.raises(RpcError) as refusal:
        params = {"name": "Nvme0", "trtype": "pCiE", "traddr": NOWHERE, **params}
        daemon.rpc("bdev_nvme_attach_controller", **params)
    return refusal.value.message


def test_bad_attachments_are_explained_and_leave_nothing(daemon):
    for spelling in (NOWHERE, "FFFE:FF:1F.7", "fffe.ff.1f.7"):
        assert f"{NOWHERE}: there is no such device" in attach_error(daemon, traddr=spelling)
    for wrong in (
        "",
        "1f.7",
        "fffe:ff:20.0",
        "fffe:ff:1f.8",
        f"{NOWHERE}.",
        f"0:{NOWHERE}",
        "../x",
    ):
        assert "is not a PCI address" in attach_error(daemon, traddr=wrong)
    assert "trtype 'rdma' is not supported; use " in attach_error(daemon, trtype="rdma")
    assert "prchk_guard" in attach_error(daemon, prchk_guard=True)
    assert "name" in attach_error(daemon, name="")
    assert daemon.rpc("bdev_nvme_get_controllers") == []


def test_an_unknown_controller_is_named(daemon):
    for method, code in [
        ("detach_controller", -19),
        ("get_controllers", -22),
        ("reset_controller", -19),
        ("get_controller_health_info", -32603),
    ]:
        with pytest.raises(RpcError, match=f"no NVMe controller is named Nope.*{code}"):
            daemon.rpc(f"bdev_nvme_{method}", name="Nope")


@pytest.mark.parametrize(
    ("flags", "kept_away"),
    [
        (["-u"], True),
        (["-B", NOWHERE], True),
        (["-A", "fffe:ff:1f.6"], True),
        (["-A", NOWHERE, "-B", NOWHERE], True),
        (["-A", "fffe:ff:1f.6", "-A", NOWHERE], False),
        (["-B", "fffe:ff:1f.6"], False),
    ],
)
def test_flags_keep_us_from_devices(start_daemon, flags, kept_away):
    assert ("keeps us from it" in attach_error(start_daemon(*flags))) == kept_away


def test_a_flag_needs_an_address(start_daemon):
    with pytest.raises(DaemonError, match="'sda' is not a PCI address"):
        start_daemon("-B", "sda")


def test_options_add_up_and_are_saved(daemon):
    daemon.rpc("bdev_nvme_set_options", timeout_us=5_000_000, enable_flush=False)
    daemon.rpc("bdev_nvme_set_options", action_on_timeout="reset", bdev_retry_count=0)
    restart_from_saved(daemon)
    calls = {each["method"]: each for each in daemon.rpc("framework_get_config", name="bdev")}
    assert calls["bdev_nvme_set_options"]["params"] == {
        "action_on_timeout": "reset",
        "timeout_us": 5_000_000,
        "timeout_admin_us": 0,
        "bdev_retry_count": 0,
    }


def test_hotplug_is_saved_while_it_is_on(start_daemon):
    def saved():
        calls = daemon.rpc("framework_get_config", name="bdev")
        return [call["params"] for call in calls if call["method"] == "bdev_nvme_set_hotplug"]

    daemon = start_daemon("--no-pci")  # this machine's drives are not ours
    assert daemon.rpc("bdev_nvme_set_hotplug", enable=False, period_us=100000)
    assert saved() == []
    daemon.rpc("bdev_nvme_set_hotplug", enable=True, period_us=2000)
    assert saved() == [{"enable": True, "period_us": 2000}]
    daemon.rpc("bdev_nvme_set_hotplug", enable=True)
    assert saved() == [{"enable": True, "period_us": 100000}]
    daemon.rpc("bdev_nvme_set_hotplug", enable=False)
    assert saved() == []
    daemon.rpc("bdev_nvme_set_hotplug", enable=True)  # and it does not hold up the stop


# Only what changes nothing is run on this machine.
@pytest.mark.parametrize(
    ("words", "blocked", "message"),
    [
        ("setup.sh status", "5e:00", "PCI_BLOCKED: '5e:00' is not a PCI address"),
        ("setup.sh stat", "", "unknown mode 'stat'"),
        ("gen_nvme.sh", "", "run setup.sh first"),
        ("gen_nvme.sh --mode=remote", "", "no NVMe over Fabrics"),
        ("gen_nvme.sh -n many", "", "needs a number"),
    ],
)
def test_the_scripts_explain_bad_input(words, blocked, message):
    script, *arguments = words.split()
    result = subprocess.run(
        [ROOT / "scripts" / script, *arguments],
        env={**os.environ, "PCI_ALLOWED": "none", "PCI_BLOCKED": blocked},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_wish_for_pinning_is_saved(daemon):
    def pinning_methods():
        calls = [
            call
            for name in ("vhost_blk", "vhost_scsi", "nvmf")
            for call in daemon.rpc("framework_get_config", name=name)
        ]
        return [call["method"] for call in calls if call["params"].get("pin_memory")]

    daemon.rpc("bdev_null_create", name="n", num_blocks=8, block_size=512)
    wishes = {
        "vhost_create_blk_controller": {"ctrlr": "b", "dev_name": "n"},
        "vhost_create_scsi_controller": {"ctrlr": "s"},
        "nvmf_create_subsystem": {"nqn": "nqn.2024-01.org.example:vm"},
    }
    for method, params in wishes.items():
        daemon.rpc(method, pin_memory=True, **params)
    daemon.rpc("vhost_create_scsi_controller", ctrlr="plain")
    restart_from_saved(daemon)
    assert pinning_methods() == list(wishes)
