"""--ref-image-args, whose supported keys depend on the family."""

from dev.compare import compute_psnr
from tests.input_images import write_test_image

REFERENCE_FLAGS = ("-r", "a.png", "--model-args", "text_length=16", "--ref-image-args", "vae_input_max_pixels=4096")
ZERO_TIMESTEP_FLAGS = ("--ref-image-args", "force_ref_timestep_zero=true")


def test_force_ref_timestep_zero_is_applied_or_rejected_by_family(sdcli, flow):
    write_test_image("a.png", 64, 64)
    assert "does not take force_ref_timestep_zero" in sdcli.expect_failure(
        "-m", flow("flux1-kontext")[1], *REFERENCE_FLAGS, *ZERO_TIMESTEP_FLAGS
    )
    default_image, zero_timestep_image = (
        sdcli.render_image("-m", flow("qwen-image-edit")[1], *REFERENCE_FLAGS, *extra_flags)
        for extra_flags in ((), ZERO_TIMESTEP_FLAGS)
    )
    assert compute_psnr(default_image, zero_timestep_image) < 50
