"""The file bdev on block devices and file systems, with the daemon inside a guest that has them."""

import pytest

from guest.inside import Inside

MODULES = ["loop", "crc32c_generic", "ext4", "btrfs", "dm-delay", "dm-flakey"]


@pytest.fixture(scope="module")
def inside(shared_boot):
    return Inside(shared_boot(modules=MODULES), "guest.inside.file")


@pytest.mark.parametrize("use", ["mount", "partition", "swap", "mapper", "image"])
def test_what_the_host_uses_is_refused_for_writing(inside, use):
    writing, reading, afterwards = inside.run("used_device", use)
    assert "is in use on this host" in (writing or "accepted")
    assert (reading, afterwards) == (None, None)


def test_a_device_that_is_mounted_before_its_guest_starts_is_not_written(inside):
    assert inside.run("mounted_after_creation") == [""]


def test_two_daemons_hand_a_device_over_and_it_cannot_be_mounted(inside):
    (complaint,) = inside.run("migration")
    assert "busy" in complaint


def test_a_failed_flush_of_a_device_outlives_its_daemon(inside):
    assert inside.run("failed_flush_of_a_device") == [False, False, []]


def test_a_device_without_direct_io_is_written_through(inside):
    assert inside.run("buffered_device") == [True]


@pytest.mark.parametrize(("attribute", "bounced"), [("-C", True), ("+C", False)])
def test_pages_that_change_in_flight_can_be_read_from_btrfs(inside, attribute, bounced):
    readable, details = inside.run("btrfs", attribute)
    assert readable
    assert (details["direct"], details.get("bounced", False)) == (True, bounced)


def test_a_device_that_needs_stable_pages_gets_them(inside):
    assert inside.run("device_that_needs_stable_pages") == [True, False]


def test_a_partition_its_disk_and_a_loop_devices_file_are_known_as_one(inside):
    assert inside.run("twins") == [True, True, True, False]


def test_a_store_grows_with_its_device(inside):
    before, after = inside.run("store_on_a_device_that_grows")
    assert after == before + 64
