"""Holds the tables of scripts/rpc.py to SPDK's published client and to the daemon's methods.

Each line of rpc_words/*.txt is a command line that both clients run against a mock. After it may
come " => " and the JSON that the mock answers (by default, true). A command that SPDK has needs
lines that, between them, use each of SPDK's options for it.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from harness.daemon import BINARY
from harness.rpc_clients import OURS, SCRIPTS, SPDK, MockDaemon, ServerModeClient

sys.path.insert(0, str(SCRIPTS))
from penstock_rpc import commands
from penstock_rpc.table import IgnoredCommand

COMMANDS = commands.by_name()
IGNORED = {name for name, command in COMMANDS.items() if isinstance(command, IgnoredCommand)}
CASES = [
    line
    for path in sorted(Path(__file__).with_name("rpc_words").glob("*.txt"))
    for line in path.read_text().splitlines()
    if line and not line.startswith("#")
]


def words_of(case):
    return shlex.split(case.partition(" => ")[0])


@pytest.fixture(scope="module")
def mock():
    with (
        tempfile.TemporaryDirectory(prefix="pst") as folder,
        closing(MockDaemon(Path(folder, "rpc"))) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def ours(mock):
    with closing(ServerModeClient(OURS, mock.address)) as client:
        yield client


@pytest.fixture(scope="module")
def spdk(mock):
    with closing(ServerModeClient(SPDK, mock.address)) as client:
        yield client


@pytest.fixture(scope="module")
def methods():
    listed = json.loads(subprocess.check_output([BINARY, "--rpc-schema"]))["methods"]
    return {method["name"]: method for method in listed}


def without_unset_flags(command, params, prefix=""):
    """SPDK's client sends false for some flags that were not given, where ours sends nothing."""
    unset = {
        argument.param: not argument.settings["const"]
        for argument in command.arguments
        if isinstance(argument.settings.get("const"), bool)
    }
    unset["with_batches"] = False
    return {
        key: without_unset_flags(command, value, f"{key}.") if isinstance(value, dict) else value
        for key, value in params.items()
        if unset.get(prefix + key, ...) is not value
    }


@pytest.mark.parametrize("case", CASES)
def test_same_words_make_the_same_request_and_output(mock, ours, spdk, case):
    line, _, result = case.partition(" => ")
    mock.result = json.loads(result or "true")
    mock.take_requests()
    their_outcome, [theirs] = spdk.run(line), mock.take_requests()
    our_outcome, [sent] = ours.run(line), mock.take_requests()
    expected = without_unset_flags(COMMANDS[words_of(case)[0]], theirs.get("params", {}))
    assert sent["method"] == theirs["method"]
    # As text, because Python takes 1, 1.0 and True for equal, and the daemon does not.
    assert json.dumps(sent.get("params", {}), sort_keys=True) == json.dumps(
        expected, sort_keys=True
    )
    assert our_outcome == their_outcome


def options_in(help_text):
    """The options that a --help lists, each as the set of its spellings."""
    heads = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return [set(re.findall(r"(?:^|, )(--?[\w-]+)", head)) for head in heads]


def test_every_option_of_spdk_is_ours_and_has_a_case(ours, spdk):
    shared = re.findall(r"^    (\w+)", spdk.run("--help")[1], re.MULTILINE)
    faults = []
    for name in sorted((COMMANDS.keys() - IGNORED) & set(shared)):
        our_options = options_in(ours.run(f"{name} --help")[1])
        their_options = options_in(spdk.run(f"{name} --help")[1])
        assert {"-h", "--help"} in their_options
        used = {word for case in CASES if words_of(case)[0] == name for word in words_of(case)}
        if not used and not COMMANDS[name].run:
            faults.append(f"{name} has no line in rpc_words")
        for option in their_options:
            if not any(option <= spellings for spellings in our_options):
                faults.append(f"{name} lacks {sorted(option)}")
            elif used and "-h" not in option and not option & used:
                faults.append(f"no line in rpc_words uses {name} {sorted(option)}")
    assert "bdev_get_bdevs" in shared
    assert not faults


def test_every_global_option_of_spdk_is_ours(ours, spdk):
    listed = set().union(*options_in(ours.run("--help")[1]))
    theirs = set().union(*options_in(spdk.run("--help")[1]))
    assert theirs - listed == {"--go-client", "--plugin"}


def test_no_command_is_declared_twice():
    names = [command.name for table in commands.by_area().values() for command in table]
    assert sorted(names) == sorted(COMMANDS)


def sendable(command):
    """The names of all the parameters that a command can send."""
    if not command.convert:
        return {argument.param.partition(".")[0] for argument in command.arguments}
    # Only running a conversion shows what it makes: on the cases, and on each argument it leaves.
    cases = [words_of(case)[1:] for case in CASES if words_of(case)[0] == command.name]
    assert cases, f"{command.name} converts its words, so it needs a line in rpc_words"
    given = {
        name.partition(".")[0]
        for words in cases
        for name, value in vars(command.parser().parse_args(words)).items()
        if value is not None
    }
    untried = {argument.param.partition(".")[0] for argument in command.arguments} - given
    return untried.union(*(command.parse(words) for words in cases))


def test_commands_match_the_daemons_methods(methods):
    reachable = {}
    for command in COMMANDS.values():
        if not command.run:
            reachable.setdefault(command.method, set()).update(sendable(command))
    faults = [f"the daemon has no {name}" for name in reachable.keys() - methods.keys()]
    for name, method in methods.items():
        if name == "framework_hand_over":  # only a successor can go on with that conversation
            continue
        if name not in reachable:
            faults.append(f"{name} has no command")
            continue
        if method["ignored"]:
            continue
        if name in IGNORED:
            faults.append(f"{name} is a real method, but its command drops its words")
        declared = {param["name"] for param in method["params"]}
        real = {p["name"] for p in method["params"] if p["use"] in ("required", "optional")}
        faults += [f"{name} does not take {param}" for param in reachable[name] - declared]
        faults += [f"no word sends {name}'s {param}" for param in real - reachable[name]]
    assert not faults
