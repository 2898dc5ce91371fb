"""The commands, flags and links in the README and the docs are valid."""

import re
import shlex

import pytest

from dev.generated import ROOT
from sdcli.cli.parser import parse_arguments
from sdcli.options.table import FIELDS, parse_request
from sdcli.options.unsupported import UNSUPPORTED_FLAGS

PAGES = {
    path: path.read_text("utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
COMMAND = re.compile(r"^(?:\$ |# |torchrun .*? -m )?sdcli (-.*)|[`(]sdcli (-[^`)\\]*)", re.MULTILINE)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def iter_commands(page):
    for match in COMMAND.finditer(PAGES[page].replace("\\\n", " ")):
        yield shlex.split((match[1] or match[2]).replace("SHELL", "bash"), comments=True)


def test_documented_commands_parse():
    commands = [arguments for page in PAGES for arguments in iter_commands(page)]
    assert len(commands) > 50
    for arguments in commands:
        assert arguments == ["--help"] or parse_request(parse_arguments(arguments))


@parametrize_pages
def test_documented_flags_exist(page):
    scripts = " ".join(path.read_text("utf-8") for name in ("dev", "benchmarks") for path in ROOT.glob(f"{name}/*.py"))
    # Flags of torchrun and of the development scripts.
    external_flags = {"--help", "--nnodes", *re.findall(r'add_argument\(\s*"(--[\w-]+)"', scripts)}
    documented_flags = set(re.findall(r"`(--\w[\w-]*)[` ]", PAGES[page]))
    assert not documented_flags - FIELDS.keys() - UNSUPPORTED_FLAGS - external_flags


@parametrize_pages
def test_link_targets_and_anchors_exist(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


def test_the_readme_lists_every_page():
    listed_pages = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert {ROOT / name for name in ("README.md", "CHANGELOG.md", *listed_pages)} == PAGES.keys()


def test_readme_image_matches_make_demo_output(sdcli):
    [arguments] = re.findall(r"/sdcli (-m demo .*)", (ROOT / "Makefile").read_text("utf-8"))
    sdcli.expect_success(*shlex.split(arguments), "--expect", ROOT / "docs/demo.png")
