"""What the client does for a person: sizes with suffixes, short errors and completion."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from harness.rpc_clients import OURS, SCRIPTS, run_client
from harness.terminal import on_terminal

sys.path.insert(0, str(SCRIPTS))
from penstock_rpc import commands


def parse(line):
    name, *words = shlex.split(line)
    return commands.by_name()[name].parse(words)


@pytest.mark.parametrize(
    ("line", "suffixed", "bare"),
    [
        ("bdev_lvol_create -l pool vm {}", "20G", "20480"),
        ("bdev_lvol_resize pool/vm {}", "1.5TiB", "1572864"),
        ("bdev_lvol_resize pool/vm {}", "2048k", "2"),
        ("bdev_lvol_create_lvstore base pool -c {}", "4M", "4194304"),
        ("bdev_malloc_create {} 512", "512K", "0.5"),
        ("bdev_null_create a 1 {}", "4K", "4096"),
        ("bdev_null_create a {} 512", "1048576B", "1"),
        ("bdev_copy a b -m {}", "1g", "1024"),
    ],
)
def test_a_suffix_stands_for_a_bare_number(line, suffixed, bare):
    assert repr(parse(line.format(suffixed))) == repr(parse(line.format(bare)))


@pytest.mark.parametrize(
    ("size", "complaint"),
    [
        ("20GB", "could be a power of 1000 or of 1024; for the latter, write 20G"),
        ("1536K", "1536K is not a whole number of MiB"),
        ("1.5", "must be a whole number of MiB"),
        ("1,5G", "must be a whole number of MiB"),
        ("20X", "must be one of B, K, M, G, T, P"),
    ],
)
def test_a_doubtful_size_is_refused(size, complaint, capsys):
    with pytest.raises(SystemExit):
        parse(f"bdev_lvol_resize pool/vm {size}")
    assert complaint in capsys.readouterr().err


def test_every_size_takes_a_suffix():
    sizes = {
        f"{command.name} {argument.word}": argument.settings["type"]
        for command in commands.by_name().values()
        for argument in command.arguments
        if "type" in argument.settings and re.search("MiB|in bytes", argument.settings["help"])
    }
    assert len(sizes) > 20
    assert [name for name, parser in sizes.items() if parser in (int, float)] == []


@pytest.mark.slow
def test_an_error_is_one_line_on_a_terminal_only(daemon):
    def shown(*words):
        with on_terminal(daemon, *words) as terminal:
            status, text = terminal.finish()
        [line] = text.splitlines()
        return status, line

    status, line = shown("bdev_lvol_delete", "pool/\x1b[2J")
    assert status == 1
    assert line.startswith(r"bdev_lvol_delete: No such device: there is no volume 'pool/\x1b[2J'")
    assert shown("bdev_lvol_delete") == (
        2,
        "rpc.py bdev_lvol_delete: the following arguments are required: name",
    )
    piped = run_client(OURS, daemon.rpc_socket, "bdev_lvol_delete", "pool/a", status=1)
    assert "\nGot JSON-RPC error response\nresponse:\n{\n" in piped.stdout
    daemon.stop()
    assert "No such file or directory. Is the daemon running?" in shown("bdev_get_bdevs")[1]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("-s bdev_copy bdev_split_", "bdev_split_create bdev_split_delete"),
        ("--dry", "--dry-run --dry_run"),
        ("bdev_split_create a --", "--help --split-size-bytes --split-size-mb"),
        ("bdev_reset_iostat -m ''", "all error maxmin none"),
        ("bdev_reset_iostat --mode = e", "error"),
        ("load_config -j ''", ""),
        ("no_such_command -", ""),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        source {SCRIPTS}/completion.sh
        COMP_WORDS=({SCRIPTS}/rpc.py {typed})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        read -r -a spec < <(complete -p penstock-rpc)
        "${{spec[-2]}}" "${{COMP_WORDS[0]}}" "${{COMP_WORDS[-1]}}"
        echo "${{COMPREPLY[*]}}"
    """
    assert subprocess.check_output(["bash", "-ec", script], text=True) == offered + os.linesep
