# shellcheck shell=bash
# Only the headers are needed here: the library is loaded when it is first used.
part rbd "the Ceph RBD bdev" librbd-dev
probe_rbd() { links rbd/librbd.h; }
