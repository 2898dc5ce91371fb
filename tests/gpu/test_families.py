"""Tests of every network and weight type on a real GPU, with the kernels and CUDA graphs that the simulation lacks."""

from pathlib import Path

import pytest

from dev.compare import compute_psnr
from sdcli.planning.hardware_probe import probe_machine
from tests.engine.test_flow_families import CASES, get_flags
from tests.families.hunyuan_image import test_images as hunyuan
from tests.families.hunyuan_image.conftest import model_directories, undistilled_weights, weights  # noqa: F401
from tests.families.wan import common
from tests.families.wan.conftest import wan  # noqa: F401
from tests.images.conftest import inputs, model_zoo  # noqa: F401
from tests.images.test_placements import build_arguments

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not probe_machine().gpus, reason="no GPU")]


def assert_gpu_matches_cpu(sdcli, *arguments, min_psnr=50):
    """Assert that the GPU's image matches the CPU's: above `min_psnr` in f32, and approximately in half precision.

    Offloading the weights must not change the half-precision image.
    """

    def render_image(*extra_flags, machine=None):
        output_directory = Path(str(len(list(Path().iterdir()))))
        report = sdcli.expect_success(
            *arguments, *extra_flags, "-o", output_directory / "%d.png", "--json", machine=machine
        ).json
        assert not [warning for warning in report["warnings"] if "continuing with" in warning]
        return max(output_directory.iterdir())

    expected, gpu_machine = render_image(), probe_machine()
    assert compute_psnr(render_image("--dtype", "f32", machine=gpu_machine), expected) > min_psnr
    half_precision = render_image(machine=gpu_machine)
    assert compute_psnr(half_precision, expected) > 25
    assert compute_psnr(render_image("--offload-to-cpu", machine=gpu_machine), half_precision) == float("inf")


@pytest.mark.parametrize("name", CASES)
def test_transformer_matches_cpu(sdcli, flow, name):
    assert_gpu_matches_cpu(sdcli, "-m", flow(name)[1], *get_flags(name))


@pytest.mark.parametrize("weight_type", ["q8_0", "q4_1", "f8_e4m3", "orbit_w4a16"])
def test_weight_type_matches_cpu(sdcli, flow, weight_type):
    assert_gpu_matches_cpu(sdcli, "-m", flow("flux1-dev")[1], *get_flags("flux1-dev"), "--type", weight_type)


def test_fast_with_teacache_matches_cpu(sdcli, flow):
    extra_flags = ("--fast", "--cache-mode", "teacache", "--scm-mask", "1,0,1", "--scm-policy", "static")
    # With --dtype f32, only the CPU uses 8-bit matmuls.
    assert_gpu_matches_cpu(sdcli, "-m", flow("flux1-dev")[1], *get_flags("flux1-dev"), *extra_flags, min_psnr=30)


def test_circular_hires_matches_cpu(sdcli):
    assert_gpu_matches_cpu(
        sdcli, "-m", "demo", "-p", "a red circle", "-i", "in.png", "--steps", 4, "--hires", "--circular"
    )


def test_video_matches_cpu(sdcli, wan):  # noqa: F811
    assert_gpu_matches_cpu(sdcli, "-m", wan("t2v-a14b")[1], *common.VIDEO_ARGUMENTS)


def test_mixture_of_experts_matches_cpu(sdcli, model_directories):  # noqa: F811
    assert_gpu_matches_cpu(sdcli, "-m", model_directories["base"], *hunyuan.FLAGS)


@pytest.mark.parametrize("name", ["unet", "flux", "hires"])
def test_auxiliary_networks_match_cpu(sdcli, model_zoo, name):  # noqa: F811
    assert_gpu_matches_cpu(sdcli, *build_arguments(model_zoo, name), "--steps", 3, "--dtype", "auto", min_psnr=45)
