"""doc/guide.md from top to bottom, as it is printed, with a real libvirt and its guest.

Only the package manager and systemd are stood in for; test_install.py has the real ones.
"""

import re
import shlex
import shutil
from contextlib import closing
from xml.etree import ElementTree

import pytest

from guest.rig.cache import output_of
from guest.rig.firmware import write_boot_disk
from guest.rig.libvirt import USER, Libvirt, LibvirtGuest
from harness.daemon import ROOT
from harness.page import Page
from harness.wait import wait_until

GUIDE = (ROOT / "doc/guide.md").read_text()
GREETING = "booted from the golden image"
GIB = 1 << 30

# Runs the printed command without KVM or a window, until the disk has greeted.
QEMU = f"""
    {shutil.which("qemu-system-x86_64")} "${{@/#kvm/tcg}}" \\
        -display none -nic none -serial file:qemu &
    until grep -qs '{GREETING}' qemu; do kill -0 $! || exit; sleep 0.1; done
    kill $! && wait $!
"""

# Arguments with which each command of the guide's table would work on a file.
VIRSH_ARGUMENTS = {
    "domblkthreshold": "vda 100",
    "blockresize": "vda 40G",
    "blkdeviotune": "vda --total-iops-sec 100",
    "blockcopy": "vda --dest /nonexistent --transient-job",
    "snapshot-create-as": "--disk-only",
    "backup-begin": "",
    "checkpoint-create-as": "",
}


@pytest.fixture
def libvirt():
    with closing(Libvirt()) as libvirt:
        yield libvirt


@pytest.fixture
def daemon(start_daemon):
    owner = ("--socket-owner", str(USER.pw_uid))
    daemon = start_daemon("--protect", "--state-file", "state.json", *owner)
    daemon.dir.chmod(0o711)
    return daemon


@pytest.fixture
def page(daemon, libvirt):
    places = ("/var/lib/penstock", "/srv/images", "/srv/backups", "/mnt/new", "/dev/disk/by-id")
    paths = {place: daemon.dir / place.rpartition("/")[2] for place in places}
    for folder in paths.values():
        folder.mkdir()
    for drive in "abc":
        output_of("truncate", "--size=256M", paths["/dev/disk/by-id"] / f"drive-{drive}")
    write_boot_disk(daemon.dir / "golden.raw", GREETING)
    image = paths["/srv/images"] / "debian.qcow2"
    output_of("qemu-img", "convert", "-O", "qcow2", daemon.dir / "golden.raw", image)
    paths |= {"/run/penstock": daemon.dir, "vm1.xml": libvirt.dir / "vm1.xml"}
    programs = {
        **dict.fromkeys(("apt-get", "systemctl", "chown"), 'echo "${0##*/} $*"'),
        "virsh": f'exec {shlex.join(libvirt.virsh_command)} "$@"',
        "qemu-system-x86_64": QEMU,
    }
    return Page("guide.md", daemon, {**paths, "scripts/package.sh": "true", "9717": "0"}, programs)


def line_of(name, table, screen):
    return re.search(rf"^{name} .*", screen.partition(f"\n{table} ")[2], re.MULTILINE)[0]


def write(guest, mib, text):
    block = f"printf %-4096s '{text}'"
    return guest.start(f"{block} | dd of=/dev/vda bs=4096 seek={mib * 256} conv=fsync")


def read(guest, mib):
    block = f"dd if=/dev/vda bs=4096 skip={mib * 256} count=1 iflag=direct 2> /dev/null"
    return guest.output(f"{block} | tr -d '\\0'")


def set_up(page, daemon, libvirt):
    """Returns the guest, once its XML has booted from the disk as it stands."""
    assert "systemctl enable --now penstock" in page.run("Install")
    page.run("Make a pool")
    page.run("Import a golden image")
    assert re.search(r"\bvm1 .* vm1", page.run("Give a guest a clone"))
    page.run("With QEMU alone")

    (xml,) = re.findall(r"```xml\n(.*?)```", GUIDE, re.DOTALL)
    domain = libvirt.emulated(xml.replace("/run/penstock", str(daemon.dir)))
    ElementTree.ElementTree(domain).write(libvirt.dir / "vm1.xml")
    page.run("With libvirt")
    wait_until(lambda: GREETING in libvirt.console, "the firmware to boot the disk")
    libvirt.virsh("destroy", "vm1")
    libvirt.virsh("undefine", "vm1")
    return LibvirtGuest(libvirt, domain, modules=["virtio_blk"])


def check_what_virsh_refuses(libvirt):
    rows = re.findall(r"^\| (`.*`) \| Refuses", GUIDE, re.MULTILINE)
    assert rows
    for command in re.findall(r"`(.*?)`", " ".join(rows)):
        with pytest.raises(RuntimeError, match=r"not supported|unsupported|could not find base"):
            libvirt.virsh(command, "vm1", *VIRSH_ARGUMENTS.get(command, "vda").split())


def back_up_and_restore(page, guest):
    for day in ("monday", "tuesday"):
        write(guest, 100, day).wait()
        page.run("Back up")
    write(guest, 100, "a mistake").wait()
    page.run("Restore")
    guest.follow_restart()
    assert read(guest, 100) == "tuesday"
    assert guest.output("cat /sys/block/vda/serial") == "vm1"


def fill_the_pool(page, daemon, guest):
    (store,) = daemon.rpc("bdev_lvol_get_lvstores")
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="pool", timeout_sec=599)
    daemon.rpc(
        "bdev_lvol_create", lvs_name="pool", lvol_name="hog", size_in_mib=store["free_clusters"]
    )
    writer = write(guest, 200, "waited")
    wait_until(lambda: " no space " in line_of("vm1", "GUEST", page.run("Upgrade", 1)), "the wait")
    page.run("A full pool")
    writer.wait()
    assert read(guest, 200) == "waited"
    assert daemon.rpc("bdev_lvol_get_lvstores")[0]["free_clusters"] > 49 * 1024


def replace_drives(page, daemon):
    page.run("A failing drive")
    assert daemon.rpc("bdev_lvol_get_lvstores")[0]["base_bdev"] == "Pool1"
    (daemon.dir / "penstock/pool.img").unlink()

    def mirror_is(pattern):
        return re.search(pattern, line_of("Mirror0", "MIRROR", page.run("Upgrade", 1)))

    page.run("A mirrored pool", 0)
    wait_until(lambda: mirror_is(" ok +DriveA in sync, DriveB in sync"), "the first copy")
    page.run("A mirrored pool", 1)
    wait_until(lambda: mirror_is(" ok +DriveA in sync, DriveC in sync"), "the rebuild")


def test_a_guests_whole_life(page, daemon, libvirt):
    with set_up(page, daemon, libvirt) as guest:
        assert guest.output("blockdev --getsize64 /dev/vda; nproc").split() == [str(20 * GIB), "2"]
        check_what_virsh_refuses(libvirt)
        page.run("Grow a disk")
        guest.wait_until(f"[ $(blockdev --getsize64 /dev/vda) = {30 * GIB} ]")
        back_up_and_restore(page, guest)
        assert " pool/vm1 " in line_of("vm1", "GUEST", page.run("Watch the host"))
        fill_the_pool(page, daemon, guest)
        page.run("A slow guest")
        replace_drives(page, daemon)

        assert page.run("Upgrade", 0).endswith("systemctl reload penstock\n")
        daemon.take_over()
        assert (read(guest, 100), read(guest, 200)) == ("tuesday", "waited")
        report = page.run("Upgrade", 1)
        assert report.startswith("[]\n")
        assert re.search(" (ok|idle) +pool/vm1 ", line_of("vm1", "GUEST", report))
        assert "error" not in guest.output("dmesg | grep vda")

        page.run("Remove a guest")
    assert daemon.rpc("vhost_get_controllers") == []
    page.check_all_run()
