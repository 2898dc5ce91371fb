"""The caches that sd-cli also implements."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from sdcli.options.speed import CACHE_MODE_KEYS
from tests.caches.toy import run_with_cache

# From sd-cli's caches and samplers with the network of `make_sine_network`: the computed calls, and the result.
SD_CLI_RESULTS = json.loads(Path(__file__).with_name("sd_cli.json").read_text())
FLOW, MASK = "flow --steps 12 --cfg-scale 4", "110100110101"


def test_every_mode_has_a_reference_result():
    recorded_modes = {line.partition("--cache-mode ")[2].split()[0] for line in SD_CLI_RESULTS}
    assert recorded_modes == set(CACHE_MODE_KEYS) - {"none", "disabled", "teacache", "forecast"}


@pytest.mark.parametrize("line", SD_CLI_RESULTS)
def test_cache_matches_sd_cli(line):
    (computed, expected), (sampling, flag, cache_flags) = SD_CLI_RESULTS[line], line.partition("--cache-mode")
    actual = run_with_cache(sampling, flag + cache_flags)
    assert (actual.computed, actual.cache.reused_step_count) == (computed, computed.count("0"))
    assert_close(actual.x.flatten(), torch.tensor(expected), atol=1e-5 * max(map(abs, expected)), rtol=0)


@pytest.mark.parametrize("mode", ["easycache", "ucache", "dbcache", "spectrum", "forecast"])
def test_static_mask_overrides_the_cache(mode):
    assert run_with_cache(FLOW, f"--cache-mode {mode} --scm-policy static --scm-mask {','.join(MASK)}").computed == MASK


@pytest.mark.parametrize(("threshold", "computed"), [(0, "1" * 12), (1000, MASK)])
def test_dynamic_mask_defers_to_the_cache_on_zeros(threshold, computed):
    flags = f"--cache-mode dbcache --cache-option threshold={threshold} --scm-mask {','.join(MASK)}"
    assert run_with_cache(FLOW, flags).computed == computed


def test_warmup_steps_are_computed():
    assert (
        run_with_cache(FLOW, "--cache-mode dbcache --cache-option threshold=1000,warmup=6").computed == "111111000001"
    )


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_order_extrapolates_polynomials_of_that_degree_exactly(degree):
    def make_network(_):
        return lambda x, timestep, passes: x + (timestep / 300) ** degree

    line = "flow --cfg-scale 1 --sigmas " + ",".join(str(tenths / 10) for tenths in range(10, -1, -1))
    flags = "--cache-mode taylorseer --scm-policy static --scm-mask 1,1,1,1,0,0,1,0,1,0 --cache-option order="
    exact = run_with_cache(line, "", make_network).x
    assert_close(run_with_cache(line, f"{flags}{degree}", make_network).x, exact)
    assert (run_with_cache(line, f"{flags}{degree - 1}", make_network).x - exact).abs().min() > 0.01
