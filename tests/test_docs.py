"""The pages of figures say what the committed JSON says."""

import re

import pytest
from helpers import ROOT
from publish import pages, public, verdict


def test_the_pages_are_current():
    made = pages()
    assert set(made) == {"results.md", "tuning.md", "performance.md"}
    for name, page in made.items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page, "run python docs/publish.py"


@pytest.mark.parametrize(
    ("interval", "expected"),
    [((0.1, 2), "held"), ((-0.1, 2), "within noise"), ((0, 0), "within noise"), ((-2, -0.1), "failed")],
)
def test_a_claim_holds_only_if_its_interval_is_above_zero(interval, expected):
    assert verdict({"interval": interval}) == expected


def test_a_record_holds_no_post_and_no_local_folder():
    report = {"examples": ["a post"], "settings": {"judge": "/home/me/judge", "model": "owner/name"}, "x": [1 / 3]}
    assert public(report) == {"settings": {"judge": "judge", "model": "owner/name"}, "x": [0.33333]}


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in [ROOT / "README.md", ROOT / "rewards/README.md", *(ROOT / "docs").glob("*.md")]
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
