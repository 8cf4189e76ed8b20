"""Installing from a fresh copy of the sources, which is gone before anything is run."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from guest.rig.cache import output_of
from harness import daemon as daemon_module
from harness.blk import attach_blk
from harness.daemon import ROOT
from harness.links import broken_links
from harness.load import Load

# By name, since a checkout may also hold its user's disk images.
SOURCES = [
    "lib",
    "module",
    "app",
    "include",
    "scripts",
    "test",
    "doc",
    "configure",
    "Makefile",
    "LICENSE",
    "README.md",
]
STATE = "/var/lib/penstock"


@pytest.fixture(scope="module")
def products():
    """A folder with what `make install` made, in prefix/, and with penstock.deb."""
    # Guests do not see the host's /tmp.
    with tempfile.TemporaryDirectory(dir=ROOT, prefix="build-install") as name:
        folder, sources = Path(name), Path(name) / "sources"
        sources.mkdir()
        output_of("cp", "--archive", *SOURCES, sources, cwd=ROOT)
        output_of("./configure", f"--prefix={folder}/prefix", cwd=sources)
        output_of("make", f"--jobs={os.cpu_count()}", "BUILD=build", "install", cwd=sources)
        Path(output_of("scripts/package.sh", cwd=sources).strip()).rename(folder / "penstock.deb")
        shutil.rmtree(sources)
        yield folder


def test_make_install_serves_a_disk(products, start_daemon, monkeypatch):
    programs = products / "prefix/bin"
    monkeypatch.setattr(daemon_module, "BINARY", programs / "penstock")
    daemon = start_daemon()
    rpc = [programs / "penstock-rpc", "-s", daemon.rpc_socket]
    output_of(*rpc, "bdev_malloc_create", "-b", "Ram", "4", "512", cwd=daemon.dir)
    output_of(*rpc, "vhost_create_blk_controller", "vm", "Ram", cwd=daemon.dir)
    with attach_blk(daemon.socket_path("vm")) as disk:
        Load(disk).run(200)
    assert "\nRam " in output_of(programs / "penstock-top", "-s", daemon.rpc_socket, "-d", "0.01")


def test_bash_finds_the_completion(products):
    script = products / "prefix/share/bash-completion/completions/penstock-rpc"
    assert "-F _penstock_rpc" in output_of("bash", "-c", f"source {script}; complete -p")


def test_the_manual_page_formats_cleanly_and_has_the_flags(products):
    page = products / "prefix/share/man/man8/penstock.8"
    done = subprocess.run(["man", "--warnings", page], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert "--socket-mode MODE" in done.stdout


def test_the_installed_pages_fit_what_is_installed(products, tmp_path):
    output_of("dpkg-deb", "--extract", products / "penstock.deb", tmp_path)
    for prefix in (products / "prefix", tmp_path / "usr"):
        pages = list((prefix / "share/doc/penstock").glob("*.md"))
        assert broken_links(pages) == []
        lines = [line for page in pages for line in page.read_text().splitlines()]
        in_checkout = re.compile(r"scripts/(rpc|top)\.py|(?<!/)build/bin/|\brpc\.py [a-z]+_")
        assert [line for line in lines if in_checkout.search(line) and "checkout" not in line] == []
        assert "PenstockDown" in (prefix / "share/penstock/alerts.yml").read_text()


def test_the_package_installs_and_systemd_runs_it_unprivileged(products, boot):
    """In a guest, whose changes to the root file system stay in its memory."""
    guest = boot()
    # dpkg knows what is installed, but is spared the slow lists of files and triggers.
    guest.run(f"""
        mkdir -p /run/dpkg/{{info,updates}} && cp /var/lib/dpkg/status /run/dpkg
        dpkg --admindir=/run/dpkg --install {products}/penstock.deb 2>&1 | grep -v 'files list file'
        mkdir /etc/systemd/system/penstock.service.d && cd $_
        printf '[Unit]\\nDefaultDependencies=no\\n' > alone.conf
        printf '[Unit]\\nWants=%s\\nAfter=%s\\n' systemd-journald.service{{,}} > logged.conf
    """)
    guest.start("""
        container=test SYSTEMD_GENERATOR_PATH=/none exec unshare --pid --fork --mount-proc \\
            /lib/systemd/systemd --system --unit=penstock.service
    """)
    guest.wait_until("[ -S /var/tmp/spdk.sock ]")
    guest.run(f"""
        install -o penstock /dev/null {STATE}/disk.img
        truncate --size 4M {STATE}/disk.img
        printf 'bdev_uring_create {STATE}/disk.img Disk\\nvhost_create_blk_controller vm Disk\\n' |
            penstock-rpc
    """)
    assert guest.output("stat -c '%U:%G %a' /run/penstock/vm") == "penstock:kvm 660"

    assert guest.output("cat /proc/$(pidof penstock)/oom_score_adj") == "-900"
    enter = "nsenter --all --root -t $(pidof systemd)"
    assert guest.output(f"{enter} systemctl show penstock -P StartLimitIntervalUSec") == "0"
    notices = f"{enter} journalctl -t penstock -p notice..notice -o cat"
    guest.wait_until(f"{notices} | grep '^notice: penstock .* is ready'")

    # After a crash the service comes back by itself, with its disk.
    first = guest.output("pidof penstock")
    guest.run(f"kill -KILL {first}")
    guest.wait_until(f"pidof penstock | grep -vx {first}")
    guest.wait_until("nsenter --all --root -t $(pidof systemd) systemctl is-active penstock")
    guest.run(f"""
        PYTHONPATH={ROOT}/test /usr/bin/python3 -c "
from harness.blk import attach_blk
with attach_blk('/run/penstock/vm') as disk: disk.write(512, b'packaged' * 64)"
        grep -q packagedpackaged {STATE}/disk.img
    """)

    # The package is upgraded, and a reload replaces the daemon under a front end that stays.
    guest.run(f"""
        inside() {{ nsenter --all --root -t $(pidof systemd) "$@"; }}
        echo 'PENSTOCK_FLAGS="--take-over-pause 30000"' >> /etc/default/penstock
        inside dpkg --admindir=/run/dpkg --install {products}/penstock.deb > /run/said 2> /dev/null
        grep "systemctl reload penstock" /run/said
        show() {{ inside systemctl show penstock -P "$1"; }}
        main=$(show MainPID) restarts=$(show NRestarts)
        PYTHONPATH={ROOT}/test /usr/bin/python3 -c "
import os
from harness.blk import attach_blk
with attach_blk('/run/penstock/vm') as disk:
    for word in (b'reload 1', b'reload 2'):
        assert not os.system('{enter} systemctl reload penstock')
        disk.write(1024, word * 64)"
        grep -q 'reload 2reload 2' {STATE}/disk.img
        [ $(show MainPID) != $main ]
        [ $(show NRestarts) = $restarts ]
        inside grep -e --take-over /proc/$(show MainPID)/cmdline
        inside systemctl is-active penstock
    """)

    # Another user is refused even where the socket is open to all, and root gives up its rights.
    guest.run("chmod 666 /var/tmp/spdk.sock")
    as_nobody = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    assert (
        "or root, may take over"
        in guest.run(f"{as_nobody} penstock --take-over", check=False).output
    )
    call = '{"id":1,"method":"framework_hand_over","params":{"version":1}}'
    guest.run(f"""
        {as_nobody} /usr/bin/python3 -c "
import socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect('/var/tmp/spdk.sock')
client.send(sys.argv[1].encode())
print(client.recv(999))" '{call}' | grep 'or root, may take over'
        chmod 600 /var/tmp/spdk.sock
        nobodys='penstock -r /var/tmp/nobody.sock -f /var/tmp/nobody.pid'
        {as_nobody} $nobodys < /dev/null &> /run/nobody.log &
        penstock-rpc -s /var/tmp/nobody.sock -r 500 framework_wait_init
        $nobodys --take-over --take-over-pause 30000 --detach < /dev/null &> /run/root.log
        wait $!
        [ $(stat -c %U /proc/$(cat /var/tmp/nobody.pid)) = nobody ]
        kill $(cat /var/tmp/nobody.pid)
    """)
    outside = guest.run("penstock --take-over", check=False)
    assert "is a service; use 'systemctl reload penstock'" in outside.output

    # Images and backups may lie where the service cannot go: here a device, and a disk that fills.
    guest.run(f"""
        modprobe loop
        mkdir /run/private && mount -t tmpfs -o size=1m,mode=700 none /run/private
        image=$(losetup --find --show --read-only {STATE}/disk.img)
        penstock-rpc <<< "bdev_malloc_create -b Ram 16M 512
            bdev_lvol_create_lvstore Ram pool
            volume_import $image pool/vm
            volume_backup /run/private pool/vm"
        qemu-img compare /run/private/pool/vm/0001-*.qcow2 $image
        mount -o remount,size=$(($(du -sk /run/private | cut -f1) + 64))k /run/private
    """)
    full = guest.run("penstock-rpc volume_backup /run/private pool/vm --full", check=False)
    assert (full.status, "No space left on device" in full.output) == (1, True)
    assert guest.output("find /run/private -name '*.qcow2*' | wc -l") == "1"

    # A new installation has the guard rails.
    delete = "penstock-rpc -r 100 bdev_uring_delete Disk"
    assert "refused by --protect" in guest.run(delete, check=False).output

    # An earlier release left no such file, and an upgrade makes none.
    guest.run(f"""
        rm /etc/default/penstock
        mv {STATE}/state.json /run
        inside() {{ nsenter --all --root -t $(pidof systemd) "$@"; }}
        inside dpkg --admindir=/run/dpkg --install {products}/penstock.deb 2> /dev/null
        mv /run/state.json {STATE}
        inside systemctl restart penstock
        [ ! -e /etc/default/penstock ]
        {delete}
    """)
