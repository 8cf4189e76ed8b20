"""volume_backup, volume_restore and volume_list. test/guest has them under a guest and kills."""

import functools
import hashlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.backups import backing_of, qemu_img, rpc, snapshot_of, stepped, tries
from harness.blk import attach_blk
from harness.lvol import (
    attached,
    contents,
    create_faulty_store,
    create_volume,
    open_base,
    snapshot,
    volumes,
    write,
)
from harness.memory import KIB, MIB
from harness.page import Page
from harness.rpc_clients import OURS
from harness.serving import BDEV, create_bdev, iostat, serve_blk
from harness.terminal import on_terminal

pytestmark = pytest.mark.soak

DATA = random.Random(1).randbytes(MIB)
SIZE_MIB = 4


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon("--protect")
    open_base(daemon, size=1024 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    create_volume(daemon, "v", SIZE_MIB)
    write(daemon, "v", MIB, DATA)
    return daemon


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backups"


def back_up(daemon, folder, *options, volume="v"):
    """Returns the file, and what was said."""
    done = rpc(daemon, "volume_backup", folder, f"lvs/{volume}", *options)
    return Path(done.stdout.strip()), done.stderr


def change(daemon):
    write(daemon, "v", 4 * KIB, os.urandom(4 * KIB))


def read_with_qemu(file):
    flat = file.parents[3] / "flat"
    qemu_img("convert", "-O", "raw", file, flat)
    return flat.read_bytes()


def restored(daemon, file):
    rpc(daemon, "volume_restore", file, "lvs/restored")
    data = contents(daemon, "restored")
    daemon.rpc("bdev_lvol_delete", name="lvs/restored")
    return data


def snapshots(daemon):
    return {volume["uuid"] for volume in volumes(daemon).values() if volume["is_snapshot"]}


def listing(file):
    return sorted(path.name for path in file.parent.iterdir())


@pytest.mark.parametrize("seed", range(int(os.environ.get("PENSTOCK_BACKUP_SEEDS", 2))))
def test_each_backup_of_random_changes_is_its_snapshot(daemon, folder, seed):
    """Odd seeds have granules smaller than a qcow2 cluster, and an external snapshot."""
    generator, held = random.Random(seed), {}
    if seed % 2:
        daemon.rpc("bdev_lvol_delete_lvstore", lvs_name="lvs")
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", cluster_sz=64 * KIB)
        (daemon.dir / "outside.img").write_bytes(DATA)
        create_bdev(daemon, "uring", "outside", size=SIZE_MIB * MIB)
        daemon.rpc("bdev_lvol_clone_bdev", bdev="outside", lvs_name="lvs", clone_name="v")
    for count in (10, 20, 0, 5):
        with attached(daemon, "v") as disk:
            for _ in range(count):
                size = 512 * generator.randint(1, generator.choice([2, 64, 2048]))
                at = generator.randrange(0, SIZE_MIB * MIB - size + 1, 512)
                kind = generator.randrange(4)
                if kind < 2:
                    disk.write(at, generator.randbytes(size) if kind else bytes(size))
                else:
                    (disk.discard if kind == 2 else disk.write_zeroes)(at, size)
        file, said = back_up(daemon, folder)
        assert (said, backing_of(file)) == ("", max(held).name if held else None)
        assert snapshots(daemon) == {snapshot_of(file)}
        held[file] = contents(daemon, "v")
    moved = folder.rename(folder.with_name("moved")) / "lvs/v"
    for file, expected in held.items():
        assert read_with_qemu(moved / file.name) == expected
    assert restored(daemon, moved / file.name) == expected


def test_an_incremental_of_a_tebibyte_reads_only_the_changes(daemon, folder):
    create_volume(daemon, "big", 1 << 20)
    # 100 MiB in pieces of 1 MiB and of 16 KiB, all over it.
    places = random.Random(1).sample(range(40 * MIB, (1 << 40) - 2 * MIB, 2 * MIB), 99 + 64)
    changes = {at + 48 * KIB: DATA[: MIB if i < 99 else 16 * KIB] for i, at in enumerate(places)}
    with attached(daemon, "big") as disk:
        for at in range(0, 40 * MIB, MIB):
            disk.write(at, DATA)
        back_up(daemon, folder, volume="big")
        for at, data in changes.items():
            disk.write(at, data)
        disk.discard(0, 30 * MIB)  # which needs no reading
    before = iostat(daemon)["bytes_read"]
    file, _ = back_up(daemon, folder, volume="big")
    assert 100 * MIB <= iostat(daemon)["bytes_read"] - before < 101 * MIB
    assert file.stat().st_size < 106 * MIB
    rpc(daemon, "volume_restore", file, "lvs/new")
    with attached(daemon, "new") as disk:
        assert (disk.read(29 * MIB, MIB), disk.read(30 * MIB, MIB)) == (bytes(MIB), DATA)
        assert all(disk.read(at, len(data)) == data for at, data in changes.items())


def test_a_restored_volume_is_thin_where_the_guest_had_unmapped(daemon, folder):
    write(daemon, "v", 3 * MIB, DATA)
    back_up(daemon, folder)
    with attached(daemon, "v") as disk:
        disk.discard(MIB, MIB)
    rpc(daemon, "volume_restore", back_up(daemon, folder)[0], "lvs/new")
    assert contents(daemon, "new") == bytes(3 * MIB) + DATA
    assert volumes(daemon)["new"]["num_own_clusters"] == 1


def overwrite(path, offset, data):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def recreate(daemon, *_):
    daemon.rpc("bdev_lvol_delete", name="lvs/v")
    create_volume(daemon, "v", SIZE_MIB)


BREAKS = {
    "has been deleted": lambda daemon, _, last: daemon.rpc(
        "bdev_lvol_delete", name=snapshot_of(last)
    ),
    "has been reverted": lambda daemon, *_: daemon.rpc(
        "bdev_lvol_revert", lvol_name="lvs/v", snapshot_name="lvs/early"
    ),
    "has been resized": lambda daemon, *_: daemon.rpc(
        "bdev_lvol_resize", name="lvs/v", size_in_mib=5
    ),
    "is of another volume": recreate,
    "Z.qcow2 is missing": lambda _, first, __: first.unlink(),
    "Z.json is missing": lambda _, __, last: last.with_suffix(".json").unlink(),
    "has changed since": lambda _, first, __: overwrite(first, MIB, b"a guest was booted from it"),
}


@pytest.mark.parametrize("reason", BREAKS)
def test_without_a_true_base_a_whole_backup_is_taken(daemon, folder, reason):
    early = snapshot(daemon, "v", "early")
    first, _ = back_up(daemon, folder)
    change(daemon)
    BREAKS[reason](daemon, first, back_up(daemon, folder)[0])
    file, said = back_up(daemon, folder)
    assert said.startswith("lvs/v: taking a whole backup, because ")
    assert reason in said
    assert backing_of(file) is None
    assert read_with_qemu(file) == contents(daemon, "v")
    assert snapshots(daemon) == {early, snapshot_of(file)}


def test_a_new_parent_is_noticed_though_it_changes_all_snapshots_alike(daemon, folder):
    for name in ("a", "b"):
        create_volume(daemon, name, 2 * SIZE_MIB)
        write(daemon, name, SIZE_MIB * MIB, name.encode() * MIB)
        daemon.rpc("bdev_lvol_set_read_only", name=f"lvs/{name}")
    daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=2 * SIZE_MIB)
    early = snapshot(daemon, "v", "early")
    back_up(daemon, folder)
    daemon.rpc("bdev_lvol_set_parent", lvol_name=early, parent_name="lvs/a")
    for ending in (daemon.kill, daemon.stop):
        ending()
        daemon.start()
        open_base(daemon, size=1024 * MIB)
        daemon.rpc("bdev_wait_for_examine")
    file, said = back_up(daemon, folder)
    assert read_with_qemu(file) == contents(daemon, "v")
    assert "has been given another parent" in said
    assert backing_of(back_up(daemon, folder)[0]) == file.name

    with stepped(daemon, "volume_backup", folder, "lvs/v") as run:
        run.run_until("nbd_create_export")
        daemon.rpc("bdev_lvol_set_parent", lvol_name=early, parent_name="lvs/b")
        status, said = run.finish()
    assert status == 1 and "has been given another parent" in said


def test_each_folder_has_a_chain_of_its_own_and_may_be_copied(daemon, folder):
    other = folder.with_name("other")
    for place in (folder, other):
        back_up(daemon, place)
        change(daemon)
    copy = shutil.copytree(other, folder.with_name("copy"), copy_function=shutil.copy)
    newest = []
    for place, is_whole in ((folder, False), (copy, False), (other, True), (copy, False)):
        change(daemon)
        file, said = back_up(daemon, place)
        assert (bool(said), backing_of(file) is None) == (is_whole, is_whole)
        assert read_with_qemu(file) == contents(daemon, "v")
        newest.append(snapshot_of(file))
    assert snapshots(daemon) == {newest[0], *newest[2:]}


def test_a_tampered_chain_is_not_restored(daemon, folder, tmp_path):
    first, _ = back_up(daemon, folder)
    change(daemon)
    last, _ = back_up(daemon, folder)
    sound = shutil.copytree(first.parent, tmp_path / "sound")
    fifo = tmp_path / "fifo"

    def edit_record(file, **fields):
        path = file.with_suffix(".json")
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    def forge(*options):
        """With a record that agrees."""
        last.unlink()
        qemu_img("create", "-f", "qcow2", "-u", "-F", "qcow2", *options, last, "4M")
        data = last.read_bytes()
        edit_record(last, sha256=hashlib.sha256(data).hexdigest(), file_size=len(data))

    def refusal():
        fifo.unlink(missing_ok=True)
        os.mkfifo(fifo)  # whoever opened it would hang
        complaint = rpc(daemon, "volume_restore", last, "lvs/new", status=1).stderr
        assert not [name for name in volumes(daemon) if name.startswith("new")]
        fifo.unlink()
        shutil.rmtree(first.parent)
        shutil.copytree(sound, first.parent)
        return complaint

    times = first.stat()
    overwrite(first, MIB, b"rot")
    os.utime(first, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert f"{first} has changed since it was written" in refusal()
    first.unlink()
    first.symlink_to(sound / first.name)
    assert "is a symbolic link" in refusal()
    edit_record(last, parent=f"../../../sound/{first.name}")
    assert "is not the name of a backup" in refusal()
    edit_record(first, sha256="0" * 64)
    assert f"{first.name} is not what {last.name} was built on" in refusal()
    edit_record(last, parent=last.name, parent_sha256="", sha256="")
    assert "lead to no whole backup" in refusal()
    edit_record(last, size="4M")
    assert "is not the record of" in refusal()
    forge("-b", fifo)
    assert f"its backing file is '{fifo}', which is not read" in refusal()
    forge("-b", first.name, "-o", f"data_file={fifo}")
    assert "its data is in an external file" in refusal()
    assert restored(daemon, last) == contents(daemon, "v")


def test_a_folder_can_have_only_backups_snapshots_deleted(daemon, folder):
    file, _ = back_up(daemon, folder)
    daemon.rpc("bdev_lvol_rename", old_name=snapshot_of(file), new_name="kept")
    create_volume(daemon, "w.backup-1-00000000", 1)
    (file.parent / ".snapshots").write_text('["kept", "v", "w.backup-1-00000000", 1]')
    assert backing_of(back_up(daemon, folder)[0]) == file.name
    assert {"kept", "v", "w.backup-1-00000000"} < volumes(daemon).keys()


def test_an_old_snapshot_that_is_in_use_stops_no_backup(daemon, folder):
    old = snapshot_of(back_up(daemon, folder)[0])
    with attach_blk(serve_blk(daemon, old, "reader")):
        for _ in range(2):
            file, said = back_up(daemon, folder)
            assert "is left for a later backup to delete" in said
            assert snapshots(daemon) == {old, snapshot_of(file)}
    daemon.rpc("vhost_delete_controller", ctrlr="reader")
    file, said = back_up(daemon, folder)
    assert (said, snapshots(daemon)) == ("", {snapshot_of(file)})


def test_a_read_that_fails_fails_the_backup(start_daemon, folder):
    daemon = start_daemon()
    fault = {"name": create_faulty_store(daemon), "io_type": "read", "error_type": "failure"}
    create_volume(daemon, "v", SIZE_MIB)
    for copy in ("qemu-img convert", "qemu-io --copy-on-read"):
        change(daemon)
        with stepped(daemon, "volume_backup", folder, "lvs/v") as run:
            run.run_until(copy)
            daemon.rpc("bdev_error_inject_error", **fault)
            assert run.finish()[0] == 1
        assert read_with_qemu(back_up(daemon, folder)[0]) == contents(daemon, "v")
    assert len(list(folder.rglob("*.qcow2"))) == 2


def test_several_volumes_share_one_instant_and_one_name(daemon, folder):
    create_volume(daemon, "/../a:b", 1, thin=False)
    create_volume(daemon, "..", 1)
    write(daemon, "..", 0, DATA)
    daemon.rpc("bdev_lvol_set_read_only", name="lvs/..")
    back_up(daemon, folder)
    with stepped(daemon, "volume_backup", folder, "lvs/v", "lvs//../a:b", "lvs/..") as run:
        run.run_until("qemu-io --copy-on-read")
        write(daemon, "lvs//../a:b", 0, DATA)
        assert run.finish() == (0, "lvs//../a:b is thin from now on, as after any snapshot\n")
    files = {file.parent.name: file for file in folder.glob("lvs/*/0002-*.qcow2")}
    assert len({file.name for file in files.values()}) == 1
    assert {name: read_with_qemu(file) for name, file in files.items()} == {
        "v": contents(daemon, "v"),
        "%2F..%2Fa%3Ab": bytes(MIB),
        "%2E.": DATA,
    }
    assert backing_of(back_up(daemon, folder, volume="..")[0]) == files["%2E."].name


def test_the_snapshot_is_taken_between_freeze_and_thaw(daemon, folder, tmp_path):
    log = tmp_path / "log"
    thaw = ["--thaw", f"echo thaw | tee -a {log}"]
    words = ["volume_backup", folder, "lvs/v", *thaw, "--freeze"]
    assert "'false' has failed" in rpc(daemon, *words, "false", status=1).stderr
    assert (log.read_text(), snapshots(daemon)) == ("thaw\n", set())
    with stepped(daemon, *words, f"echo freeze > {log}") as run:
        seen = {step: log.read_text() for step, _ in run.steps()}
        assert run.finish() == (0, "thaw\n")
    assert seen["bdev_lvol_snapshot_group"] == "freeze\n"
    assert seen["nbd_create_export"] == "freeze\nthaw\n"


def test_a_second_backup_leaves_the_first_alone(daemon, folder):
    with stepped(daemon, "volume_backup", folder, "lvs/v") as first:
        first.run_until("qemu-img convert")
        second = rpc(daemon, "volume_backup", folder, "lvs/v", status=1)
        assert "another backup is being written" in second.stderr
        back_up(daemon, folder.with_name("other"))
        assert first.finish() == (0, "")
    assert read_with_qemu(*folder.rglob("*.qcow2")) == contents(daemon, "v")


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["incremental", "whole"])
def test_a_backup_that_fails_or_is_stopped_leaves_nothing(daemon, folder, options):
    def limit_files(size):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    file, _ = back_up(daemon, folder)
    write(daemon, "v", 2 * MIB, DATA * 2)
    before = listing(file), snapshots(daemon), []
    words = ["volume_backup", folder, "lvs/v", *options]
    command = [*OURS, "-s", daemon.rpc_socket, *words]
    for size in (8 * KIB, MIB):  # too little for the header, and for the data
        limit = functools.partial(limit_files, size)
        done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith(f"cannot back up lvs/v to {folder}: ")
        assert "too large" in done.stderr
    assert (listing(file), snapshots(daemon), daemon.rpc("nbd_get_exports")) == before
    with stepped(daemon, *words) as run:
        run.run_until("qemu-img check")
        run.process.terminate()
        assert run.finish()[0] == 128 + signal.SIGINT
    assert (listing(file), snapshots(daemon), daemon.rpc("nbd_get_exports")) == before
    assert read_with_qemu(back_up(daemon, folder)[0]) == contents(daemon, "v")


def test_keep_deletes_only_chains_that_are_not_needed(daemon, folder):
    def numbers():
        return [int(file.name[:4]) for file in sorted(folder.glob("lvs/v/[!.]*.qcow2"))]

    back_up(daemon, folder)
    recreate(daemon)  # the first backup is now another volume's, and stays
    for expected in ([1, 2], [1, 2, 3], [1, 2, 3, 4], [1, 4, 5]):
        back_up(daemon, folder, "--keep", "2")
        assert numbers() == expected
    for _ in tries(daemon, "command", "volume_backup", folder, "lvs/v", "--keep", "1"):
        present = {file.name for file in folder.glob("lvs/v/[!.]*.qcow2")}
        records = [json.loads((folder / "lvs/v" / f"{n[:-6]}.json").read_text()) for n in present]
        assert {record["parent"] for record in records} <= {"", *present}
        assert len(present) > 1
    assert len(numbers()) == 2
    assert len(list(folder.glob("lvs/v/*"))) == 2 * 2 + len([".lock", ".snapshots"])


def test_a_terminal_shows_progress(daemon, folder):
    for title in ("backing up lvs/v", "backing up lvs/v", "restoring lvs/new"):
        write(daemon, "v", MIB, DATA)
        words = ["volume_backup", folder, "lvs/v"]
        if "restoring" in title:
            words = ["volume_restore", max(folder.rglob("*.qcow2")), "lvs/new"]
        with on_terminal(daemon, *words) as terminal:
            terminal.await_text(title.encode() + rb" \[[#.]+\] +\d+% .* of 1\.0 MiB")
            assert terminal.finish()[0] == 0


def test_the_table_has_space_and_guests(daemon):
    snapshot(daemon, "v", "monday")
    thick = create_volume(daemon, "\x1b[2J", 2, thin=False)
    write(daemon, "v", 0, DATA)
    serve_blk(daemon, "lvs/v", "vm1")
    serve_blk(daemon, daemon.rpc("bdev_512e_create", name="boot", base_bdev_name=thick), "vm2")
    rows = [" ".join(line.split()) for line in rpc(daemon, "volume_list").stdout.splitlines()]
    total = daemon.rpc("bdev_lvol_get_lvstores")[0]["total_data_clusters"]
    assert rows == [
        "STORE BASE SIZE USED FREE USE% PROMISED STATE",
        f"lvs {BDEV} {total}.0 MiB 4.0 MiB {total - 4}.0 MiB 0% 6.0 MiB ok",
        "",
        "VOLUME KIND SIZE OWN SHARED PARENT GUESTS",
        r"lvs/\x1b[2J thick 2.0 MiB 2.0 MiB 0.0 KiB - vm2 (listening)",
        "lvs/monday snapshot 4.0 MiB 0.0 KiB 1.0 MiB - -",
        "lvs/v thin 4.0 MiB 1.0 MiB 1.0 MiB monday vm1 (listening)",
    ]


def test_the_manuals_commands(start_daemon, tmp_path):
    daemon = start_daemon("--protect")
    open_base(daemon)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="pool")
    (tmp_path / "disk").write_bytes(DATA)
    qemu_img("convert", "-f", "raw", "-O", "qcow2", "disk", "debian.qcow2", cwd=tmp_path)
    page = Page("backup.md", daemon, paths={"/srv": tmp_path}, programs={"virsh": "true"})
    page.run_all()
    with (tmp_path / "vm1.raw").open("rb") as flat:
        assert flat.read(MIB) == DATA
    assert "pool/vm1-restored" in [volume["alias"] for volume in volumes(daemon).values()]
