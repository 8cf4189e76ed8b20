"""The rig itself, with QEMU's own disks: a check that cannot fail would prove nothing."""

import signal

import pytest

from guest.checks import empty_image, fio_verify
from guest.rig import CommandError, GuestError, boot_firmware, newer_qemu


@pytest.fixture(scope="module")
def guest(shared_boot):
    return shared_boot(
        "-blockdev", "null-co,node-name=forgetful,read-zeroes=on",
        "-device", "virtio-blk-pci,drive=forgetful",
        modules=["virtio_blk"], share_root=False, programs=["fio"], qemu=newer_qemu(),
    )  # fmt: skip


def test_status_and_output_come_back(guest):
    result = guest.run("echo 'a\\n é'\necho \"b\" >&2; exit 3", check=False)
    assert (result.status, result.output) == (3, "a\\n é\nb\n")


def test_a_failure_inside_a_script_raises(guest):
    with pytest.raises(CommandError):
        guest.run("false | true; true")


def test_fio_notices_a_disk_that_forgets(guest):
    with pytest.raises(CommandError, match="bad magic"):
        fio_verify(guest, "/dev/vda", None)


def test_a_job_survives_migration_but_not_a_reboot(boot):
    guest = boot(share_root=False, memory_mib=256)
    job = guest.start("echo started; touch /tmp/mark; exec sleep 100000")
    guest.wait_until("[ -e /tmp/mark ]")
    source = guest.vm.process
    guest.migrate()
    assert source.poll() is not None
    assert (job.running, job.output) == (True, "started\n")
    job.signal()
    assert job.wait(check=False).status == 128 + signal.SIGTERM
    assert not job.running

    guest.reboot()
    guest.run("[ ! -e /tmp/mark ]")
    with pytest.raises(GuestError, match="Kernel panic"):
        guest.run("echo c > /proc/sysrq-trigger")


def test_a_blank_disk_does_not_boot(tmp_path):
    drive = f"file={empty_image(tmp_path / 'blank', 1)},format=raw,if=virtio"
    with pytest.raises(GuestError):
        boot_firmware("-drive", drive, expect="anything")
