import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data, feature

from sdcli.media.canny import HIGH_THRESHOLD, LOW_THRESHOLD, SIGMA, detect_canny_edges


def detect_edges(pixels):
    return np.asarray(detect_canny_edges(Image.fromarray(pixels)).convert("L")) == 255


@pytest.mark.filterwarnings("ignore:`skimage.feature.canny` is deprecated")
@pytest.mark.parametrize("load_photo", [data.astronaut, data.camera])
def test_edges_match_scikit_image(load_photo):
    pixels = load_photo()
    luma = pixels @ [0.299, 0.587, 0.114] if pixels.ndim == 3 else pixels.astype(float)
    blurred = ndimage.gaussian_filter(luma, SIGMA, mode="nearest")
    max_magnitude = np.hypot(ndimage.sobel(blurred, 0), ndimage.sobel(blurred, 1)).max()
    expected = feature.canny(luma, SIGMA, LOW_THRESHOLD * max_magnitude, HIGH_THRESHOLD * max_magnitude, mode="nearest")
    assert expected.sum() > 10_000
    assert (detect_edges(pixels) != expected).sum() < 0.001 * expected.sum()


@pytest.mark.parametrize("degrees", range(0, 360, 15))
def test_a_straight_edge_is_thin_and_unbroken_in_every_direction(degrees):
    y, x = np.indices((64, 64)) - 31.5
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    distance = x * cosine + y * sine
    edges = detect_edges((255 * (distance + 0.5).clip(0, 1)).round().astype(np.uint8))
    assert np.abs(distance[edges]).max() < 1
    widths = edges.sum(1 if abs(cosine) >= abs(sine) else 0)[8:-8]
    assert set(widths) <= ({1, 2} if degrees % 90 else {1})


@pytest.mark.parametrize("rotation_count", range(4))
def test_a_weak_edge_is_kept_only_if_it_touches_a_strong_one(rotation_count):
    pixels = np.zeros((96, 96), np.uint8)
    pixels[:, 30:] = np.interp(np.arange(96), (0, 60), (200, 12)).round()[:, None]
    pixels[:, :12] = 12
    edges = np.rot90(detect_edges(np.rot90(pixels, rotation_count)), -rotation_count)
    assert edges[70:95, 28:32].any(1).all() and not edges[:, :20].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "color"), [((32, 24), "black"), ((32, 24), "grey"), ((1, 9), "red"), ((2, 2), "red")])
def test_a_flat_image_has_no_edges(size, color):
    edges = detect_canny_edges(Image.new("RGB", size, color))
    assert (edges.mode, edges.size, edges.getbbox()) == ("RGB", size, None)
