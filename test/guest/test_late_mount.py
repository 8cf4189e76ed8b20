"""The daemon starts before the NFS share that holds its images has been mounted."""

from guest.inside import Inside
from guest.rig.cache import cached, output_of, unpack_packages


def nfs_server():
    """Unpacked and not installed, since installing the package would start a server."""

    def fill(folder):
        output_of("apt-get", "download", "nfs-kernel-server", cwd=folder)
        unpack_packages(folder, folder)

    return cached("nfs-server", fill)


def test_its_images_are_served_when_it_comes_and_no_others_meanwhile(boot):
    """The guest is its own server, and has no network but its loopback."""
    server = nfs_server()
    guest = boot(modules=["nfsd", "nfsv4"])
    guest.run(f"""
        export PATH={server}/usr/sbin:$PATH LD_LIBRARY_PATH={server}/usr/lib/x86_64-linux-gnu
        ip link set lo up
        mkdir -p /run/share /var/lib/nfs/v4recovery && touch /var/lib/nfs/{{etab,rmtab}}
        mount -t tmpfs share /run/share
        mount -t nfsd nfsd /proc/fs/nfsd
        exportfs -i -o rw,fsid=0,no_root_squash,insecure 127.0.0.1:/run/share
        rpc.mountd --no-nfs-version 3
        rpc.nfsd --no-nfs-version 3 --host 127.0.0.1 1
        echo Y > /proc/fs/nfsd/v4_end_grace
    """)
    Inside(guest, "guest.inside.network").run("mounted_late")
