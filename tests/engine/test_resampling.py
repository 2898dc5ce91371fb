import numpy as np
import pytest
import torch
from PIL import Image

from sdcli.engine.resampling import LATENT_UPSCALERS, interpolate_latent, resize_image

# The results are recorded from sd-cli's interpolation.
LATENT = [[0.0, 3.0, -2.0], [5.0, -4.0, 1.0]]
LINEAR = [[0.0, 1.2, 3.0, -0.0, -2.0], [2.5, 1.3, -0.5, -0.5, -0.5], [5.0, 1.4, -4.0, -1.0, 1.0]]
CUBIC = [
    [-0.822, 1.557, 3.608, 0.307, -2.824],
    [2.788, 1.336, -0.5, -0.716, -0.5],
    [6.398, 1.115, -4.608, -1.739, 1.824],
]
RECORDED_LATENTS = {
    "Latent": LINEAR,
    "Latent (antialiased)": LINEAR,
    "Latent (bicubic)": CUBIC,
    "Latent (bicubic antialiased)": CUBIC,
    "Latent (nearest)": [[0, 0, 3, 3, -2], [0, 0, 3, 3, -2], [5, 5, -4, -4, 1]],
    "Latent (nearest-exact)": [[0, 0, 3, -2, -2], [5, 5, -4, 1, 1], [5, 5, -4, 1, 1]],
}
GRAYS = [[0, 255, 40], [250, 10, 128]]
RECORDED_GRAYS = {
    "Lanczos": [[0, 115, 255, 153, 3], [123, 132, 132, 103, 79], [255, 150, 0, 54, 156]],
    "Nearest": [[0, 0, 255, 255, 40], [0, 0, 255, 255, 40], [250, 250, 10, 10, 128]],
}


@pytest.mark.parametrize("upscaler", LATENT_UPSCALERS)
def test_latents_match_sd_cli(upscaler):
    channels = torch.tensor([1.0, -0.5])
    actual = interpolate_latent(torch.tensor(LATENT)[None, ..., None] * channels, 3, 5, upscaler)
    torch.testing.assert_close(
        actual, torch.tensor(RECORDED_LATENTS[upscaler])[None, ..., None] * channels, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("upscaler", "repeats"),
    [
        ("Latent (nearest)", "766766766766766766766766"),
        ("Latent (nearest-exact)", "221222221222222122221222222122221222221222221222"),
    ],
)
def test_nearest_follows_sd_cli_at_sizes_where_torch_does_not(upscaler, repeats):
    expected = [index for index, count in enumerate(repeats) for _ in range(int(count))]
    latent = torch.arange(float(len(repeats))).view(1, 1, -1, 1)
    assert interpolate_latent(latent, 1, len(expected), upscaler).flatten().tolist() == expected


@pytest.mark.parametrize("upscaler", LATENT_UPSCALERS)
def test_latent_interpolation_can_downscale_and_preserves_dtype(upscaler):
    actual = interpolate_latent(torch.ones(1, 8, 6, 4, dtype=torch.bfloat16), 5, 9, upscaler)
    torch.testing.assert_close(actual, torch.ones(1, 5, 9, 4, dtype=torch.bfloat16))


@pytest.mark.parametrize("upscaler", RECORDED_GRAYS)
def test_images_match_sd_cli(upscaler):
    def convert_to_rgb(grays):
        grays = np.array(grays, np.uint8)
        return np.dstack([grays, 255 - grays, np.full_like(grays, 9)])

    actual = resize_image(Image.fromarray(convert_to_rgb(GRAYS)), 5, 3, upscaler)
    assert (
        np.abs(np.asarray(actual, int) - convert_to_rgb(RECORDED_GRAYS[upscaler])).max() <= 1
    )  # ties may round in either direction
