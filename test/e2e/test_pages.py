"""The manual in the checkout. test/guest/test_install.py looks at what is installed of it."""

from harness.daemon import ROOT
from harness.links import broken_links


def test_every_link_leads_somewhere():
    assert broken_links([ROOT / "README.md", *(ROOT / "doc").glob("*.md")]) == []


def test_a_broken_link_would_be_seen(tmp_path):
    (page := tmp_path / "a.md").write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#d) [3](e.md)\n")
    assert broken_links([page]) == ["a.md: a.md#d", "a.md: e.md"]
