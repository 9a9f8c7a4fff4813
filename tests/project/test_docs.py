"""The pages say what the committed JSON says, and what they name exists."""

import ast
import json
import re
import shlex

import publish
import pytest
from files import ROOT
from jinja2 import Environment
from jinja2.nodes import Name
from layers import LAYERS
from manual import PAGES, blocks, command_lines, text_of
from publish import public, recorded, render, templates

import visp_trl
from visp_trl.cli.parser import _COMMANDS, _Parser, parse
from visp_trl.settings.loading import presets

EXAMPLES = [f"examples/{name}/README.md" for name in ("alt_text", "new_method", "receipts")]
EVERY_PAGE = [*PAGES, "README.md", "CHANGELOG.md", "CONTRIBUTING.md", *EXAMPLES]
# These belong to pip, accelerate, make, the benchmarks and other engines.
OTHERS_FLAGS = {"--force-reinstall", "--no-deps", "--config_file", "--num_processes", "--quick", "--minutes"}
OTHERS_FLAGS |= {"--device", "--outtype", "--outfile", "--mmproj", "--force"}


def test_the_pages_are_current():
    pages, _ = render(templates(), recorded())
    assert set(pages) == {"results.md", "performance.md"}
    for name, page in pages.items():
        assert text_of(f"docs/{name}") == page, "run python docs/publish.py"


def test_the_records_are_small_and_hold_only_what_is_shown():
    assert sum(path.stat().st_size for path in (ROOT / "docs/results").iterdir()) <= 100_000
    sources, records = templates(), recorded()
    _, shown = render(sources, records)
    assert [name for name in records if not shown[name]] == [], "no page shows these files"
    reports = {node.name for node in Environment().parse(sources["results.md"]).find_all(Name)}
    assert [name for name in reports & records.keys() if shown[name] != records[name]] == [], "record these again"


def test_a_record_keeps_what_a_template_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    for folder in ("templates", "results"):
        (tmp_path / folder).mkdir()
    page = "{{ run.a.x }} {{ run.sides | join }} {{ run.rows | sum(attribute='n') }} {{ 'y' in run.b }}"
    (tmp_path / "templates/page.md.jinja").write_text(page)
    rows = [{"n": 1, "other": 0}, {"n": 2, "other": 0}]
    report = {"a": {"x": 0.5, "y": 2}, "b": {"y": 3, "z": 4}, "c": 5, "sides": {"l": {"s": 1}, "r": {}}, "rows": rows}
    (source := tmp_path / "report.json").write_text(json.dumps(report))
    publish.main([f"run={source}"])
    kept = {"a": {"x": 0.5}, "b": {"y": 3}, "sides": {"l": {}, "r": {}}, "rows": [{"n": 1}, {"n": 2}]}
    assert recorded() == {"run": kept}
    publish.main([])
    assert (tmp_path / "page.md").read_text() == "0.5 lr 3 True"
    with pytest.raises(SystemExit):
        publish.main([f"unused={source}"])
    assert recorded() == {"run": kept}


def test_a_record_holds_no_post_and_no_local_folder():
    report = {"examples": ["a post"], "settings": {"judge": "/home/me/judge", "model": "owner/name"}, "x": [1 / 3]}
    assert public(report) == {"settings": {"judge": "judge", "model": "owner/name"}, "x": [0.33333]}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        ((ROOT / page).parent / file if file else ROOT / page, anchor)
        for page in EVERY_PAGE
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page))
    ]
    assert len(links) > 100
    assert [(path, part) for path, part in links if not path.exists() or (part and part not in anchors(path))] == []


@pytest.mark.slow
def test_every_command_in_the_manual_parses():
    commands = []
    for page in PAGES:
        for script in (code for language, code in blocks(text_of(page)) if language == "sh"):
            for name, value in re.findall(r'^([A-Z]+)="([^"]*)"', script, re.MULTILINE):
                script = script.replace(f"${name}", " ".join(value.split()))
            commands += [shlex.split(line)[1:] for line in command_lines(script) if line.startswith("visp ")]
    assert len(commands) > 40
    for command in commands:
        parse([word.replace("$SOURCES", "--skip_bad_rows").replace("$seed", "1") for word in command])


def test_every_flag_in_the_manual_exists():
    known = {"--version", *OTHERS_FLAGS}
    for add_flags, _ in _COMMANDS.values():
        add_flags(parser := _Parser())
        known |= parser._option_string_actions.keys()
    pages = [page for page in PAGES if page != "docs/performance.md"]
    named = {flag for page in pages for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*(?<!_)\b", text_of(page))}
    assert len(named) > 80
    assert named - known == set()


def test_every_preset_and_public_name_is_in_the_manual():
    assert [name for name in presets() if f"`{name}`" not in text_of("docs/training.md")] == []
    assert [name for name in visp_trl.__all__ if not re.search(rf"\b{name}\b", text_of("docs/python.md"))] == []


def test_the_functions_that_the_method_names_exist():
    table = "\n".join(line for line in text_of("docs/method.md").splitlines() if line.startswith("| "))
    places = re.findall(r"`([\w/]+\.py)`(?:: ((?:`[\w.]+`(?:, )?)+))?", table)
    for file, names in places:
        module = ast.parse(text_of(f"visp_trl/{file}"))
        for name in re.findall(r"[\w.]+", names):
            node = module
            for part in name.split("."):
                node = next((inner for inner in node.body if getattr(inner, "name", None) == part), None)
                assert node, f"{file} has no {name}"
    losses = {f"losses/{path.name}" for path in (ROOT / "visp_trl/losses").glob("[a-z]*.py")}
    assert losses <= {file for file, _ in places}


def test_the_map_of_the_code_has_the_layers_of_the_imports():
    first_cells = re.findall(r"^\| (`\w+/`.*?) \|", text_of("CONTRIBUTING.md"), re.MULTILINE)
    packages = [{name for name in layer if (ROOT / "visp_trl" / name).is_dir()} for layer in LAYERS]
    assert [set(re.findall(r"`(\w+)/`", cell)) for cell in first_cells] == packages
