"""Every parameter of every method is checked as its table says, before the handler runs."""

import json
import subprocess

import pytest

from harness.daemon import BINARY, RpcError

INTEGER_ENDS = {"int32": (-(2**31), 2**31 - 1), "uint32": (0, 2**32 - 1), "uint64": (0, 2**63 - 1)}
RIGHT = {"string": "x", "boolean": False, "uuid": "00000000-0000-0000-0000-000000000001", "json": 1}
WRONG = {"string": [5, []], "boolean": [1, "true"], "uuid": [5, "", "1234"], "json": []}


def right_value(param):
    if "choices" in param:
        return param["choices"][0]
    return RIGHT.get(param["type"], param.get("range", [0])[0])


def wrong_values(param):
    if param["use"] == "ignored":
        return []
    if param["use"] == "unsupported":
        return ["not neutral"]
    if "choices" in param:
        return [0, "none of them"]
    if param["type"] in WRONG:
        return WRONG[param["type"]]
    low, high = param.get("range", INTEGER_ENDS[param["type"]])
    return [low - 1, high + 1 if high < 2**63 - 1 else 1e19, low + 0.5, str(low), True, {}]


def wrong_calls(method):
    """Yields parameters with one mistake each, and the words that must name it."""
    required = {p["name"]: right_value(p) for p in method["params"] if p["use"] == "required"}
    yield {**required, "nope": 1}, "unknown parameter 'nope'"
    for name in required:
        yield {**required, name: None}, f"parameter '{name}' is required"
        yield {key: required[key] for key in required if key != name}, f"parameter '{name}' is"
    for param in method["params"]:
        for value in wrong_values(param):
            yield {**required, param["name"]: value}, f"parameter '{param['name']}' "


@pytest.mark.parametrize(("phase", "flags"), [("startup", ["--wait-for-rpc"]), ("runtime", [])])
def test_each_mistake_is_refused_by_name(start_daemon, phase, flags):
    daemon = start_daemon(*flags)
    schema = json.loads(subprocess.check_output([BINARY, "--rpc-schema"]))
    methods = [method for method in schema["methods"] if method[phase]]
    assert [method["name"] for method in methods] == daemon.rpc("rpc_get_methods", current=True)
    for method in methods:
        for params, words in [] if method["ignored"] else wrong_calls(method):
            with pytest.raises(RpcError) as refusal:
                daemon.rpc(method["name"], **params)
            assert refusal.value.code == -32602
            assert refusal.value.message.startswith(f"{method['name']}: {words}")


def test_whole_reals_nulls_and_neutral_values_are_accepted(daemon):
    daemon.rpc(
        "bdev_null_create", name="a", num_blocks=1e3, block_size=512.0, uuid=None, md_size=0.0
    )
    (bdev,) = daemon.rpc("bdev_get_bdevs")
    assert (bdev["num_blocks"], bdev["block_size"]) == (1000, 512)


def test_ignored_parameters_get_one_notice(start_daemon):
    daemon = start_daemon("--wait-for-rpc")
    for _ in range(2):
        daemon.rpc("bdev_set_options", bdev_io_pool_size=1, bdev_io_cache_size=1)
    (notice,) = (line for line in daemon.log.splitlines() if "bdev_set_options" in line)
    assert notice.endswith("bdev_io_pool_size, bdev_io_cache_size")
