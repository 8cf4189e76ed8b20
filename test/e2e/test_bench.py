"""scripts/bench.py: that it yields its tables and plots, and that its sums are right."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness.daemon import BUILD, ROOT
from harness.wait import TIMEOUT_S

sys.path.append(str(ROOT / "scripts"))

from penstock_bench import plot  # noqa: E402
from penstock_bench.cli import SETTINGS  # noqa: E402
from penstock_bench.model import BenchError, Sample  # noqa: E402
from penstock_bench.report import Section, microseconds, update_summary  # noqa: E402
from penstock_bench.studies import STUDIES, USUAL  # noqa: E402

SVG = "{http://www.w3.org/2000/svg}"


def bench(folder, *flags, status=0):
    command = [ROOT / "scripts/bench.py", "--setting=check", "--build", BUILD, "--disk-mib=4"]
    done = subprocess.run(
        [*command, "--page=page.md", *flags],
        cwd=folder, capture_output=True, text=True, timeout=10 * TIMEOUT_S,
    )  # fmt: skip
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr


@pytest.mark.soak
def test_every_study_fills_its_place_in_the_manual(tmp_path):
    page = tmp_path / "page.md"
    before = (ROOT / "doc/performance.md").read_text()
    page.write_text(before)
    bench(tmp_path, "--samples=samples")

    marked = re.compile(r"<!-- bench.py: (\S+) -->(.*?)<!-- end -->", re.S)
    assert marked.sub("", page.read_text()) == marked.sub("", before)
    sections = dict(marked.findall(page.read_text()))
    assert set(sections) == {"machine", *STUDIES}
    samples = [json.loads(line) for line in (tmp_path / "samples").read_text().splitlines()]
    assert re.search(r"\| A group on .* IOPS \| [-+][\d.]+% \| [-+][\d.]+% \|", sections["limits"])
    assert re.search(r"\| 3 \| [\d.]+% \| \d+ KiB \|", sections["idle"])
    assert re.search(r"QEMU's mirror \| \d.*across the switch \| \d", sections["moves"], re.S)
    assert re.search(r"on tmpfs( \| [\d.k]+ \S+){4} \|", sections["take-over"])
    for sample in samples:
        if sample["study"] == "neighbours":
            assert f"| {microseconds(sample['p50_us'])} /" in sections["neighbours"]
    assert all(sample["cpu_percent"] for sample in samples if sample["study"] == "offered")
    for name in set(USUAL) - {"limits", "idle", "neighbours", "moves", "take-over"}:
        own = [sample for sample in samples if sample["study"] == name]
        assert any(sample["iops"] for sample in own)
        for sample in own:
            rows = re.findall(rf"^\| {re.escape(sample['row'])} \|.*", sections[name], re.M)
            assert re.search(rf"\| {plot.short(sample['iops'])} [|/]", "".join(rows))
        links = re.findall(r"!\[.*\]\((.*)\)", sections[name])
        assert links
        for link in links:
            words = {text.text for text in ElementTree.parse(tmp_path / link).iter(f"{SVG}text")}
            assert words >= {sample[key] for sample in own for key in ("row", "column")}
    assert "qemu-storage-daemon" in sections["depth"]


@pytest.mark.slow
def test_nbdcopy_is_measured_against_every_server(tmp_path):
    bench(tmp_path, "--study=nbd", "--disk-mib=1")
    rows = [row for row in (tmp_path / "page.md").read_text().splitlines() if "×" in row]
    assert [row.count("×") for row in rows] == [2] * 5


@pytest.mark.soak
def test_encryption_is_measured_against_the_libraries_and_qemu(tmp_path):
    bench(tmp_path, "--study=encryption", "--disk-mib=1")
    rows = [row for row in (tmp_path / "page.md").read_text().splitlines() if "×" in row]
    assert [row.count("×") for row in rows] == [1] * 2 + [2] * 4 + [1] * 6


@pytest.mark.slow
def test_a_drive_is_handed_from_target_to_target(tmp_path):
    drive = tmp_path / "drive"
    with drive.open("wb") as file:
        file.truncate(128 << 20)
    bench(tmp_path, "--erase-drive=drive", "--study=volumes", "--rounds=2", "--no-qemu")
    assert any(drive.read_bytes()[3 << 20 : 4 << 20])


def test_a_peer_that_fails_is_named_and_the_rest_is_kept(tmp_path):
    peer = tmp_path / "bdevperf"
    peer.write_text('#!/bin/sh\n[ "$1" = --version ] || { echo no huge pages >&2; exit 1; }\n')
    peer.chmod(0o755)
    said = bench(tmp_path, "--study=in-process", "--cores=1", "--spdk", peer, status=1)
    assert "bdevperf ended with status 1: no huge pages" in said
    page = (tmp_path / "page.md").read_text()
    assert re.search(r"\| 1 core \| \d.* \| – \| – \|", page)
    assert "Failed, and so incomplete: bdevperf, 1 core." in page


@pytest.mark.parametrize(
    ("flag", "words", "status"),
    [
        ("--spdk=/bin/true", "give the path of SPDK's", 1),
        ("--study=nvme-tcp", "needs --spdk with the path of spdk_nvme_perf", 1),
        ("--erase-drive=nothing", "--erase-drive nothing: No such file", 1),
        ("--build=nothing", "run make", 1),
        ("--summary=nothing", "--summary nothing: there is no such page", 1),
        ("--rounds=0", "--rounds", 2),
    ],
)
def test_a_mistake_is_named(tmp_path, flag, words, status):
    assert words in bench(tmp_path, flag, status=status)


def test_a_ratio_is_the_median_of_the_rounds_own():
    section = Section("s")
    grid = section.grid(SETTINGS["check"])
    for column, rates in {"A": [100, 900, 2000], "B": [50, 100, 500]}.items():
        grid.cells["row", column] = [Sample(rate, rate, 1) for rate in rates]
    section.rates(grid, "Row")
    assert section.blocks[0].endswith("| row | 900 | 100 | **4.00×** (2.00–9.00) |")


def test_a_summary_gets_new_figures_and_keeps_the_rest(tmp_path):
    section = Section("s")
    grid = section.grid(SETTINGS["check"])
    for row, ours in {"a": 300, "b": 150, "c": 200}.items():
        grid.cells[row, "Penstock"] = [Sample(ours, ours, 1)]
        grid.cells[row, "SPDK"] = [Sample(100, 100, 1)]
    section.headline("Two", grid, ["a", "b"])
    section.headline("All", grid, grid.rows)
    section.headline("Not measured", grid, ["d"])
    page = tmp_path / "page.md"
    page.write_text("Text\n| Two | 9 |\n| Not measured | 7 |\n")
    update_summary(page, section.headlines)
    assert (
        page.read_text() == "Text\n| Two | 3.0, 1.5 |\n| All | 1.5 to 3.0 |\n| Not measured | 7 |\n"
    )
    with pytest.raises(BenchError, match="no table row"):
        update_summary(page, {"Other": "1"})


def test_plots_are_to_scale():
    series = {"A": [10.0, 100.0, 1000.0], "B": [None, 500.0, None]}
    svg = ElementTree.fromstring(plot.bars("title", ["x", "y", "z"], series))
    widths = [float(box.get("width")) for box in svg.iter(f"{SVG}rect")][-4:]
    assert [width / widths[-1] for width in widths] == pytest.approx([0.01, 0.1, 0.5, 1], abs=1e-3)
    for logarithmic, step_ratio in [(False, 10), (True, 1)]:
        svg = ElementTree.fromstring(
            plot.lines("title", "axis", ["x", "y", "z"], series, logarithmic)
        )
        low, middle, high = [float(dot.get("cy")) for dot in svg.iter(f"{SVG}circle")][-3:]
        assert (middle - high) / (low - middle) == pytest.approx(step_ratio, rel=0.01)


@pytest.mark.slow
def test_the_nvme_initiator_is_measured_busy_and_idle(tmp_path):
    bench(tmp_path, "--study=nvme-initiator")
    assert "idle paths" in (tmp_path / "page.md").read_text()
