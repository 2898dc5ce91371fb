import gc
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

from sdcli.cli.main import run_command
from tests import tiny

os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference material (../shared) is not here")
    return SHARED


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test in an empty directory, with a fixed seed and an empty user cache."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    gc.freeze()  # or each stage's garbage collection would scan the libraries that earlier tests imported
    torch.manual_seed(0)


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class CommandRunner:
    """Runs sdcli in this process, on a CPU-only machine unless the test passes `machine`."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, machine=None):
        self.capsys.readouterr()
        status = run_command([str(argument) for argument in arguments], machine or tiny.make_machine())
        return CommandResult(status, *self.capsys.readouterr())

    def expect_success(self, *arguments, **options):
        outcome = self(*arguments, **options)
        assert outcome.status == 0, outcome.err
        return outcome

    def expect_failure(self, *arguments, **options):
        """Return the error line of a command that must exit 1 without creating or deleting a file."""
        initial_paths = sorted(Path().rglob("*"))
        outcome = self("--log-level", "error", *arguments, **options)
        assert (outcome.status, outcome.out) == (1, "")
        [line] = outcome.err.splitlines()
        assert line.startswith("[ERROR] ") and "unexpected" not in line
        assert sorted(Path().rglob("*")) == initial_paths
        return line

    def render_image(self, *arguments, **options):
        """Render a small image to a new file, and return its path."""
        path = Path(f"image{len(list(Path().iterdir()))}.png")
        self.expect_success(*tiny.QUICK_ARGUMENTS, *arguments, "-o", path, **options)
        return path


@pytest.fixture
def sdcli(capsys):
    return CommandRunner(capsys)


@pytest.fixture(scope="session")
def sd1(tmp_path_factory):
    return tiny.write_checkpoint(tiny.SD1, tmp_path_factory.mktemp("models") / "sd1.safetensors")


@pytest.fixture(scope="session")
def sdxl(tmp_path_factory):
    return tiny.write_checkpoint(tiny.SDXL, tmp_path_factory.mktemp("models") / "sdxl.safetensors")


@pytest.fixture(scope="session")
def flow(tmp_path_factory):
    """A function from a name to a small diffusers pipeline and its saved directory. Tests must not modify them."""

    @cache
    def save_pipeline(name):
        from tests.flow_oracles import PIPELINES

        torch.manual_seed(0)
        pipeline, directory = PIPELINES[name](), tmp_path_factory.mktemp("flow") / name
        pipeline.set_progress_bar_config(disable=True)
        keys_without_weights = [key for key in pipeline.components if "tokenizer" in key or "processor" in key]
        for key, part in pipeline.components.items():
            if part is not None and key not in keys_without_weights:
                part.save_pretrained(directory / key)
        return pipeline, directory

    return save_pipeline


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Captured output is never shown, and xdist cannot send a log that quotes a lone surrogate."""
    report = yield
    report.sections.clear()
    return report
