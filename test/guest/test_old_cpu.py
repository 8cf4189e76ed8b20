"""The programs on too old a CPU. Other guests have a Nehalem, which is the oldest that will do."""

from harness.daemon import BUILD

PROGRAMS = sorted((BUILD / "bin").iterdir())


def test_each_says_what_an_old_one_lacks(boot):
    guest = boot("-cpu", "qemu64")
    assert len(PROGRAMS) >= 3
    for program in PROGRAMS:
        done = guest.run(f"{program} --version", check=False)
        assert done.status == 1
        assert "This CPU is too old" in done.output
        assert "it lacks ssse3, sse4.1, sse4.2, popcnt." in done.output
