"""The Rich plan table and help, which only terminals get."""

import re
import subprocess
import sys

import pytest

from sdcli.options.table import FIELDS
from sdcli.planning import report
from sdcli.planning.rich_report import render_plan

ANSI_STYLE = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def terminal_environment(monkeypatch):
    for name in ("NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def streamed_plan(sdcli, monkeypatch):
    plans, serialize_plan = [], report.serialize_plan
    monkeypatch.setattr(report, "serialize_plan", lambda plan: plans.append(plan) or serialize_plan(plan))
    sdcli.expect_success("-m", "demo", "--dry-run", "--json", "--assume-memory", "cuda0=4,ram=32", "--offload-to-cpu")
    return plans[0]


def test_rich_table_fits_terminal_and_keeps_flags_on_one_line(streamed_plan, terminal_environment):
    output = render_plan(streamed_plan)
    assert ANSI_STYLE.search(output)
    table, _, footer = ANSI_STYLE.sub("", output).rpartition("\n")
    assert footer == report.format_footer(streamed_plan) and len(footer) > 80
    assert max(map(len, table.splitlines())) <= 80
    assert re.search(r"diffusion +cuda0 +cpu +f16 +\d+ MiB +the default device", table)
    assert re.search(r"cuda0 +\[#+\.*\] +peak [\d,]+ MiB of 3,584 MiB", table)


def test_rich_help_has_every_flag_and_the_plain_examples(sdcli, monkeypatch, terminal_environment):
    plain_help = sdcli.expect_success("--help").out
    assert not ANSI_STYLE.search(plain_help)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output = sdcli.expect_success("--help").out
    assert ANSI_STYLE.search(output)
    rich_help = ANSI_STYLE.sub("", output)
    assert set(FIELDS) <= set(re.findall(r"-[\w-]+", rich_help))
    assert re.findall(r"sdcli -[mM] .*", rich_help) == re.findall(r"sdcli -[mM] .*", plain_help)


@pytest.mark.parametrize("arguments", [["--help"], ["-m", "demo", "--dry-run"]])
def test_piped_output_does_not_import_rich(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sdcli", *arguments]
    import_log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert not re.search(r"\| +rich\b", import_log)
