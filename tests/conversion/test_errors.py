import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sdcli.conversion.writer import TensorWriter
from tests import tiny


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--type", "q7_0"), "supported values are"),
        (("--tensor-type-rules", "(=q8_0"), "not a regular expression"),
        (("--tensor-type-rules", "attn"), "PATTERN=TYPE"),
        (("-o", "a.png"), "end it with .gguf or .safetensors"),
        (("-o", "a.safetensors", "--type", "q4_0"), "cannot store q4_0"),
        (("-o", "a.gguf", "--type", "orbit_w4a4"), "end the name with .safetensors"),
        (("--type", "f8_e4m3", "--tensor-type-rules", "ff=q8_0"), "no container supports both"),
        (("--type", "q4_K"), "applies to none of these weights"),
        (("--t5xxl", "demo"), "does not use --t5xxl"),
        (("--control-net", "demo"), "convert that file by itself"),
        (("-p", "<lora:absent:1>"), "absent"),
    ],
)
def test_invalid_flags_are_rejected(sdcli, sd1, flags, expected_message):
    assert expected_message in sdcli.expect_failure("-M", "convert", "-m", sd1, *flags)


def test_missing_misplaced_or_incomplete_model_is_rejected(sdcli, sd1):
    assert "needs a model" in sdcli.expect_failure("-M", "convert")
    assert "pass it as -m" in sdcli.expect_failure("-M", "convert", "--t5xxl", sd1)
    incomplete_model = tiny.write_modified_copy(
        sd1, Path("cut.safetensors"), lambda tensors: tensors.pop("model.diffusion_model.out.0.bias")
    )
    assert "lacks the tensor" in sdcli.expect_failure("-M", "convert", "-m", incomplete_model)


def test_output_path_that_is_an_input_is_rejected(sdcli, sd1):
    model = tiny.write_modified_copy(sd1, Path("a.safetensors"), lambda tensors: None)
    Path("link.gguf").symlink_to(model)
    for output in (model, "link.gguf"):
        assert "input files" in sdcli.expect_failure("-M", "convert", "-m", model, "-o", output)


def test_insufficient_disk_space_is_an_error_or_dry_run_warning(sdcli, convert, sd1, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, original=shutil.disk_usage: original(".")._replace(free=1000))
    assert "has 1,000 free" in sdcli.expect_failure("-M", "convert", "-m", sd1, "-o", "new/a.gguf")
    assert "has 1,000 free" in convert("a.gguf", "-m", sd1, "--dry-run")["warnings"][0]


@pytest.mark.parametrize(("exception", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 1)])
def test_interrupted_conversion_preserves_existing_output(sdcli, sd1, monkeypatch, exception, status):
    def write_or_raise(self, output, original=TensorWriter.write_tensor):
        if output.component == "vae":
            raise exception
        return original(self, output)

    monkeypatch.setattr(TensorWriter, "write_tensor", write_or_raise)
    Path("a.gguf").write_text("earlier")
    assert sdcli("-M", "convert", "-m", sd1, "-o", "a.gguf").status == status
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.gguf": "earlier"}


def test_sidecar_that_would_override_the_output_is_an_error(sdcli, sd1):
    Path("a.config.json").write_text('{"unet": {"attention_head_dim": 4}}')
    assert "a.config.json would override" in sdcli.expect_failure("-M", "convert", "-m", sd1, "-o", "a.gguf")


def test_dry_run_reports_sizes_without_importing_torch(convert, wide_sdxl):
    script = "import sys; from sdcli.cli.main import run_command\n"
    script += "sys.exit(run_command(sys.argv[1:]) or 'torch' in sys.modules)"
    flags = "-m", wide_sdxl, "--type", "q4_0"
    arguments = "-M", "convert", *flags, "--dry-run", "--json", "-o", Path("a.gguf").resolve()
    command = [sys.executable, "-c", script, *arguments]
    planned = json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout)
    assert not list(Path().iterdir())
    written = convert("a.gguf", *flags)
    assert (planned["components"], planned["file_bytes"]) == (written["components"], written["file_bytes"])


def test_max_ram_below_the_process_size_is_an_error(sdcli, sd1):
    assert "pass --max-ram" in sdcli.expect_failure("-M", "convert", "-m", sd1, "--max-ram", 0.1)
