"""The planner's rules, on the headers of full-size models."""

import re
import shlex

import pytest
import torch

from dev import synth
from tests import tiny
from tests.tiny import GIB

MIB = 1 << 20


@pytest.fixture(scope="module")
def sdxl_path(tmp_path_factory):
    with torch.device("meta"):
        parts = {
            prefix: {name: torch.empty(shape) for name, shape in part.iter_tensor_shapes()}
            for prefix, part in synth.FULL_SIZE["sdxl"].items()
        }
    shapes = {name: list(tensor.shape) for name, tensor in synth.convert_to_original_layout(parts).items()}
    path = tmp_path_factory.mktemp("headers") / "sdxl.safetensors"
    yield tiny.write_sparse(path, shapes)
    path.unlink()


@pytest.fixture
def get_plan(sdcli, sdxl_path):
    def get_plan(memory, flags=""):
        return sdcli("-m", sdxl_path, "--dry-run", "--json", "--assume-memory", memory, *shlex.split(flags)).json

    return get_plan


def format_placements(report):
    assert report["fits"], report["error"]
    return " ".join(f"{entry['compute']}/{entry['params']}" for entry in report["components"].values())


@pytest.mark.parametrize(
    ("memory", "flags", "expected"),
    [
        ("ram=32", "", "cpu/cpu cpu/cpu cpu/cpu"),
        ("ram=32", "--max-ram 4", "cpu/disk cpu/cpu cpu/cpu"),
        ("ram=32", "--offload-to-cpu --params-backend te=disk", "cpu/cpu cpu/disk cpu/cpu"),
        ("cuda0=24,ram=32", "", "cuda0/cuda0 cuda0/cuda0 cuda0/cuda0"),
        ("cuda0=4,ram=32", "", "cuda0/cpu cuda0/cuda0 cuda0/cuda0"),
        ("cuda0=4,cuda1=4,ram=5", "", "cuda0/cuda1 cuda0/cuda0 cuda0/cuda0"),
        ("cuda0=4,ram=5", "", "cuda0/disk cuda0/cuda0 cuda0/cuda0"),
        ("cuda0=4,cuda1=16,ram=32", "", "cuda1/cuda1 cuda1/cuda1 cuda1/cuda1"),
        ("cuda0=4,cuda1=16,ram=32", "--backend UNet=CUDA", "cuda0/cpu cuda1/cuda1 cuda1/cuda1"),
        ("cuda0=24,cuda1=16,ram=32", "--max-vram cuda0=8", "cuda1/cuda1 cuda1/cuda1 cuda1/cuda1"),
        ("cuda0=8,cuda1=16,ram=32", "--auto-fit off", "cuda0/cuda0 cuda0/cuda0 cuda0/cuda0"),
        ("cuda0=8,cuda1=16,ram=32", "--params-backend te=cuda1", "cuda0/cuda0 cuda0/cuda1 cuda0/cuda0"),
        ("cuda0=24,ram=32", "--offload-to-cpu", "cuda0/cpu cuda0/cpu cuda0/cpu"),
        (
            "cuda0=24,ram=32",
            "--backend all=gpu --clip-on-cpu --vae-on-cpu --backend vae=auto",
            "cuda0/cuda0 cpu/cpu cuda0/cuda0",
        ),
        ("cuda0=0.4,ram=32", "", "cpu/cpu cpu/cpu cpu/cpu"),
        ("cuda0=5,cuda1=5,ram=32", "--backend 'dit=cuda0 & cuda1'", "cuda0&cuda1/cuda0 cuda0/cuda0 cuda0/cuda0"),
    ],
)
def test_auto_fit_and_reported_flags_select_expected_devices(get_plan, memory, flags, expected):
    report = get_plan(memory, flags)
    assert format_placements(report) == expected
    assert format_placements(get_plan(memory, report["flags"])) == expected


@pytest.mark.parametrize(
    ("flag", "budget"), [("0", 7.5), ("3", 3), ("100", 8), ("-2", 6), ("1,cuda=5", 5), ("cuda0=5,*=1", 5)]
)
def test_max_vram_sets_gpu_budget(get_plan, flag, budget):
    report = get_plan("cuda0=8,ram=32", f"--max-vram 7 --max-vram {flag}")
    assert report["budget_bytes"]["cuda0"] == budget * GIB
    assert report["peak_bytes"]["cuda0"] <= min(budget, 7.5) * GIB


def test_ram_budget_follows_reserve_and_max_ram(get_plan, sdcli):
    assert get_plan("ram=8")["budget_bytes"]["ram"] == 6 * GIB
    assert get_plan("ram=8", "--max-ram 7")["budget_bytes"]["ram"] == 7 * GIB
    assert get_plan("ram=8", "--max-ram 70")["budget_bytes"]["ram"] == 8 * GIB
    assert sdcli.expect_success(
        "-m", "demo", "--dry-run", "--assume-memory", "ram=1.5"
    )  # less than the default reserve


def test_default_dtype_depends_on_device(get_plan):
    assert [entry["dtype"] for entry in get_plan("ram=32")["components"].values()] == ["f32"] * 3
    assert [entry["dtype"] for entry in get_plan("cuda0=24,ram=32")["components"].values()] == ["f16", "f16", "bf16"]


def test_larger_vram_limit_keeps_more_weights_resident(get_plan):
    for flags in ("--max-vram {}", "--max-vram {} --offload-to-cpu"):
        small, large = (get_plan("cuda0=24,ram=32", flags.format(limit))["components"]["diffusion"] for limit in (3, 4))
        assert large["resident_bytes"] - small["resident_bytes"] == pytest.approx(GIB, abs=100 * MIB)
    assert get_plan("cuda0=24,ram=32", "--offload-to-cpu")["components"]["diffusion"]["resident_bytes"] < 10 * MIB


def test_workspace_grows_with_workload(get_plan):
    def get_workspace_bytes(flags):
        return get_plan("cuda0=24,ram=32", flags)["components"]["diffusion"]["workspace_bytes"]

    assert (
        get_workspace_bytes("-W 512 -H 512")
        < get_workspace_bytes("--cfg-scale 1")
        < get_workspace_bytes("")
        < get_workspace_bytes("-W 2048")
    )
    assert (
        get_workspace_bytes("")
        == get_workspace_bytes(f"-p '{'photograph ' * 75}'")
        < get_workspace_bytes(f"-p {'1' * 76}")
    )


@pytest.mark.parametrize(("memory", "flag"), [("ram=32", "--max-ram"), ("cuda0=24,ram=32", "--max-vram")])
def test_memory_error_suggests_minimum_budget(get_plan, memory, flag):
    report = get_plan(memory, f"{flag} 0.1")
    assert report["fits"] is False and "docs/troubleshooting.md" in report["error"]["message"]
    min_gib = float(re.search(rf"pass {flag} ([\d.]+)", report["error"]["message"])[1])
    assert get_plan(memory, f"{flag} {min_gib}")["fits"] and not get_plan(memory, f"{flag} {min_gib - 0.01}")["fits"]


def test_large_model_is_rejected_without_streaming(get_plan):
    assert "let auto-fit" in get_plan("cuda0=4,ram=32", "--auto-fit off")["error"]["message"]
    assert (
        "drop --disable-segmented"
        in get_plan("cuda0=4,ram=32", "--disable-segmented-compute --backend gpu")["error"]["message"]
    )


def test_plain_table_shows_placements_peaks_and_flags(sdcli, sdxl_path):
    table = sdcli.expect_success("-m", sdxl_path, "--dry-run", "--assume-memory", "cuda0=4,ram=32").out
    assert re.search(r"diffusion +compute cuda0 +params cpu .* MiB stream from cpu", table)
    assert re.search(r"cuda0 +\[#+\.*\] +peak [\d,]+ MiB of 3,584 MiB", table)
    assert table.endswith("--params-backend diffusion=cpu --max-vram cuda0=3.5\n")


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--backend wheel=cpu", "diffusion, te, vae"),
        ("--backend cuda:0", "cuda0, cpu"),
        ("--backend disk", "--params-backend disk"),
        ("--backend auto&cuda0", "must name its devices"),
        ("--backend te=", "lacks a name or a value"),
        ("--params-backend tape", "cuda0, cpu, disk"),
        ("--params-backend cuda0&cpu", "cuda0, cpu, disk"),
        ("--split-mode column", "layer and row"),
        ("--auto-fit maybe", "on, off"),
        ("--max-vram 8GB", "number of GiB"),
        ("--max-vram nan", "number of GiB"),
        ("--max-vram diffusion=4", "cuda0, cpu"),
        ("--max-vram cpu=4", "--max-ram"),
        ("--max-ram -1", "number of GiB"),
        ("--assume-memory 8", "cuda0=8"),
        ("--assume-memory ram=8", "--dry-run"),
        ("--vae-tile-size 8x", "an integer"),
    ],
)
def test_invalid_value_error_lists_valid_choices(sdcli, flags, expected_text):
    line = sdcli.expect_failure("-m", "absent", *flags.split(), machine=tiny.make_machine(gpus=[8]))
    assert flags.split()[0] in line and expected_text in line


def test_lossless_cpu_decode_is_preferred_to_gpu_tiling(get_plan):
    for ram in (3.2, 4, 6, 32):
        assert get_plan(f"cuda0=0.9,ram={ram}", "-W 2048 -H 2048")["components"]["vae"]["method"] != "tiles"


def test_reason_names_ram_when_it_prevents_gpu_use(get_plan):
    assert "RAM is too short" in get_plan("cuda0=8,ram=32", "--max-ram 1.7")["components"]["diffusion"]["reason"]


def test_ignored_offload_device_logs_warning(sdcli):
    flags = ("-m", "demo", "--dry-run", "--assume-memory", "cuda0=8,cuda1=8")
    assert "not offloaded" in sdcli.expect_success(*flags, "--offload-to-cpu", "--disable-segmented-compute").err
    assert "its shard" in sdcli.expect_success(*flags, "--backend", "cuda0&cuda1", "--params-backend", "cuda1").err
