"""A syntax error reads the same from -c, from the state file and from load_config."""

import pytest

from harness.rpc_clients import OURS, run_client

SOUND = """\
{"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_null_create", "params": {
      "name": "é", "num_blocks": 8,
      "block_size": 512
    }}
  ]}
]}
"""
BARE_WORD = "text goes in double quotes, a number is plain decimal, and true, false and null are"

# What is replaced and by what, then the line, the column and the cause.
MISTAKES = {
    "comma in a call": ("512", "512,", 5, 24, "a trailing comma is not allowed"),
    "comma after a call": ("}}", "}},", 6, 7, "a trailing comma is not allowed"),
    "comma after a list": ("  ]}", "  ],}", 7, 4, "a trailing comma is not allowed"),
    "two commas": ("8,", "8,,", 4, 35, "there are two commas"),
    "no comma": ("8,", "8", 5, 7, "a comma is missing before this"),
    "no comma outside": ('"bdev",', '"bdev"', 2, 24, "a comma is missing before this"),
    "single quotes": ('"é"', "'é'", 4, 15, "text goes in double quotes, not single ones"),
    "curly quotes": ('"é"', "“é”", 4, 15, "text goes in straight double quotes"),
    "bare name": ('"name"', "name", 4, 7, BARE_WORD),
    "python": ("512", "True", 5, 21, BARE_WORD),
    "hexadecimal": ("512", "0x200", 5, 21, BARE_WORD),
    "not a number": ("512", "NaN", 5, 21, BARE_WORD),
    "fence": ('{"subsystems"', '```json\n{"subsystems"', 1, 1, "this is a Markdown fence"),
    "hash": ("512", "512 # bytes", 5, 25, "a comment begins with //"),
    "no-break space": (" 512", "\u00a0512", 5, 20, "this is a no-break space"),
    "open string": ('"block_size"', '"block_size', 5, 7, "this string is not closed on its line"),
    "backslash": ('"é"', r'"C:\disk"', 4, 15, "a backslash in this string must be written twice"),
}


@pytest.fixture(params=["-c", "--state-file", "load_config"])
def complaint(request, new_daemon):
    def about(text):
        daemon = new_daemon()
        path = daemon.dir / "config.json"
        path.write_text(text, encoding="utf-8")
        if request.param == "load_config":
            return run_client(OURS, daemon.rpc_socket, "load_config", "-j", path, status=1).stderr
        daemon.flags = (request.param, path)
        daemon.spawn()
        assert daemon.wait() == 1
        return daemon.log

    return about


@pytest.mark.slow
def test_the_cause_is_named_and_the_line_is_shown(complaint):
    for old, new, line, column, cause in MISTAKES.values():
        text = SOUND.replace(old, new)
        said = complaint(text)
        assert f"line {line}, column {column}: {cause}" in said
        assert f". The line: {text.splitlines()[line - 1].strip()}\n" in said


def test_a_long_line_is_cut_around_the_error(complaint):
    said = complaint(SOUND.replace("512", "[" + '"é", ' * 500 + "oops" + ', "é"' * 500 + "]"))
    shown = said.partition("The line: ")[2].splitlines()[0]
    assert (shown[:3], shown[-3:]) == ("...", "...")
    assert '"é", oops, "é"' in shown
    assert len(shown) < 110


def test_a_line_with_a_key_is_not_shown(complaint):
    said = complaint(SOUND.replace('"block_size": 512', '"key": "hunter2",'))
    assert "line 5, column 23: a trailing comma" in said
    assert "hunter2" not in said


def test_no_part_of_a_broken_key_is_shown(complaint):
    for member in ['"key": "c0ffee\t0"', '"key" "c0ffee"', '"key":\n  "c0ffee",', '"key":\nc0ffee']:
        said = complaint(SOUND.replace('"block_size": 512', member))
        assert "column" in said
        assert "ffee" not in said
