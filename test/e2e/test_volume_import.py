"""volume_import: what it takes, what it refuses to read, and what it leaves when it fails."""

import os
import random
import select
import signal
import subprocess
from pathlib import Path

import pytest

from harness.backups import qemu_img, rpc, stepped
from harness.lvol import contents, create_store, create_volume, used_clusters, volumes
from harness.memory import MIB
from harness.rpc_clients import OURS
from harness.serving import BDEV, iostat
from harness.terminal import on_terminal
from harness.wait import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow

DATA = random.Random(1).randbytes(MIB)


@pytest.fixture
def daemon(start_daemon, tmp_path):
    daemon = start_daemon("--protect", "--state-file", tmp_path / "state.json")
    create_store(daemon)
    return daemon


@pytest.fixture
def raw(tmp_path):
    """Its zeros are written out, and its size is not whole sectors."""
    path = tmp_path / "disk.img"
    path.write_bytes(DATA + bytes(4 * MIB) + DATA[:1000])
    return path


@pytest.fixture
def qcow2(raw):
    qemu_img("convert", "-f", "raw", "-O", "qcow2", raw, raw.with_suffix(".qcow2"))
    return raw.with_suffix(".qcow2")


def assert_nothing_is_left(daemon):
    assert (volumes(daemon), daemon.rpc("nbd_get_exports")) == ({}, [])


def refusal(daemon, image, *options):
    complaint = rpc(daemon, "volume_import", image, "lvs/v", *options, status=1).stderr
    assert_nothing_is_left(daemon)
    assert complaint.startswith(f"cannot import {image}: ")
    assert "json:" not in complaint
    return complaint


def padded(data):
    return data + bytes(-len(data) % MIB)


def test_both_formats_arrive_thin(daemon, raw, qcow2):
    for name, image in (("raw", raw), ("qcow2", qcow2.rename(qcow2.with_name("cloud.img")))):
        uuid = rpc(daemon, "volume_import", image, f"lvs/{name}").stdout
        assert uuid == volumes(daemon)[name]["uuid"] + "\n"
        assert contents(daemon, name) == padded(raw.read_bytes())
    assert used_clusters(daemon) == 4
    assert daemon.rpc("nbd_get_exports") == []


@pytest.mark.parametrize("name", ['json:{"driver":"null-co"}', "null-co:a,b=c", "-n"])
def test_a_files_name_is_only_a_name(daemon, raw, qcow2, monkeypatch, name):
    monkeypatch.chdir(qcow2.parent)
    qcow2.rename(name)
    rpc(daemon, "volume_import", "--", name, "lvs/v")
    assert contents(daemon, "v") == padded(raw.read_bytes())


def test_no_file_that_an_image_names_is_opened(daemon, tmp_path):
    """Whoever opened the FIFO for reading would hang."""
    other, backed, split, vmdk = (tmp_path / name for name in ("other", "a", "b", "c"))
    qemu_img("create", "-f", "qcow2", "-o", f"data_file={other}", split, "1M")
    qemu_img("create", "-f", "qcow2", "-b", other, "-F", "raw", backed)
    vmdk.write_text(
        '# Disk DescriptorFile\nversion=1\nCID=1\nparentCID=ffffffff\ncreateType="monolithicFlat"\n'
        f'RW 2048 FLAT "{other}" 0\n'
    )
    assert str(other) in qemu_img("info", vmdk)
    other.unlink()
    os.mkfifo(other)
    assert f"its backing file is '{other}', which is not read" in refusal(daemon, backed)
    assert "its data is in an external file" in refusal(daemon, split)
    assert "it is a VMDK image" in refusal(daemon, vmdk)
    assert "not in qcow2 format" in refusal(daemon, vmdk, "--format", "qcow2")
    assert "neither a file nor a block device" in refusal(daemon, other)
    assert "say which it is with --format" in refusal(daemon, backed.rename(tmp_path / "a.raw"))
    for name, image in (("backed", tmp_path / "a.raw"), ("vmdk", vmdk)):
        rpc(daemon, "volume_import", image, f"lvs/{name}", "--format", "raw")
        assert contents(daemon, name) == padded(image.read_bytes())


def test_what_is_no_whole_image_is_refused(daemon, raw, qcow2):
    os.truncate(qcow2, MIB)
    assert "it is damaged or cut short" in refusal(daemon, qcow2)
    qcow2.write_text("<html>Not found</html>")
    assert "not the qcow2 image that its name says" in refusal(daemon, qcow2)
    subprocess.run(["gzip", raw], check=True)
    assert "it is compressed" in refusal(daemon, f"{raw}.gz")
    assert "No such file or directory" in refusal(daemon, raw)
    raw.touch()
    assert "it is empty" in refusal(daemon, raw)


def test_the_name_must_be_new_and_in_a_store(daemon, raw):
    uuid = create_volume(daemon, "v", 1)
    for name, complaint in (
        ("lvs/v", "lvs/v already exists"),
        ("v", "not store/volume with a known store (stores: lvs)"),
        ("lvs/" + "é" * 32, "must have 1 to 63 bytes"),
    ):
        assert complaint in rpc(daemon, "volume_import", raw, name, status=1).stderr
    longest = "a" + "é" * 31
    rpc(daemon, "volume_import", raw, f"lvs/{longest}")
    assert volumes(daemon).keys() == {"v", longest}
    assert volumes(daemon)["v"]["uuid"] == uuid


def test_a_store_is_not_filled_unless_forced_and_then_gets_its_space_back(daemon, raw):
    raw.write_bytes(DATA * 32)
    assert "it holds 32.0 MiB, and store lvs has" in refusal(daemon, raw)
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=0)
    assert "No space left" in refusal(daemon, raw, "--force")
    wait_until(lambda: used_clusters(daemon) == 0, "the space to come back")


def test_an_image_that_changes_meanwhile_is_refused(daemon, raw):
    with stepped(daemon, "volume_import", raw, "lvs/v") as run:
        run.run_until("qemu-img convert")
        raw.write_bytes(DATA)
        status, complaint = run.finish()
    assert (status, "changed while it was being read" in complaint) == (1, True)
    assert_nothing_is_left(daemon)


def test_a_second_import_leaves_the_first_alone(daemon, raw):
    with stepped(daemon, "volume_import", raw, "lvs/v") as first:
        first.run_until("qemu-img convert")
        second = rpc(daemon, "volume_import", raw, "lvs/v", status=1)
        assert "another command is making lvs/v" in second.stderr
        rpc(daemon, "volume_import", raw, "lvs/w")
        assert first.finish() == (0, "")
    assert contents(daemon, "v") == padded(raw.read_bytes())


@pytest.fixture
def endless(daemon, raw):
    """An image whose import takes 20 s."""
    raw.write_bytes(DATA * 20)
    daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=1)
    return raw


def test_ctrl_c_ends_the_bar_and_leaves_nothing(daemon, endless):
    with on_terminal(daemon, "volume_import", endless, "lvs/v") as terminal:
        terminal.await_text(rb"importing lvs/v \[#*\.+\] +\d+% .* of 20\.0 MiB")
        terminal.press_ctrl_c()
        daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=0)
        assert terminal.finish()[0] == 128 + signal.SIGINT
    assert_nothing_is_left(daemon)


def test_a_killed_command_takes_qemu_img_with_it(daemon, endless):
    before = iostat(daemon)["bytes_written"]
    command = [*OURS, "-s", daemon.rpc_socket, "volume_import", endless, "lvs/v"]
    with subprocess.Popen(command) as client:
        wait_until(lambda: iostat(daemon)["bytes_written"] >= before + MIB, "the copy to begin")
        [child] = Path(f"/proc/{client.pid}/task/{client.pid}/children").read_text().split()
        with daemon.frozen(), open(os.pidfd_open(int(child))) as ended:
            client.kill()
            assert select.select([ended], [], [], TIMEOUT_S)[0]
    daemon.kill()
    daemon.start()
    [left] = volumes(daemon)
    assert left.startswith("v.unfinished-")
    daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=0)
    rpc(daemon, "volume_import", endless, "lvs/v")
    assert (list(volumes(daemon)), daemon.rpc("nbd_get_exports")) == (["v"], [])
    assert contents(daemon, "v") == endless.read_bytes()
