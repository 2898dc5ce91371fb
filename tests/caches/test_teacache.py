import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from sdcli.families.flux1.spec import Flux1Spec
from sdcli.families.flux2.spec import Flux2DevSpec, Flux2KleinSpec
from sdcli.families.hunyuan_image.spec import HunyuanImageSpec
from sdcli.families.longcat.spec import LongCatSpec
from sdcli.families.qwen_image.spec import QwenImageSpec
from sdcli.families.sensenova.spec import SenseNovaSpec
from sdcli.families.z_image.spec import ZImageSpec
from sdcli.nn.block_cache import run_cached_blocks
from sdcli.sampling.caches.teacache import TeaCacheState, fit_polynomial
from tests.caches.toy import run_with_cache

UPSTREAM_POLYNOMIALS = {
    "FluxTransformer2DModel": Flux1Spec.teacache_polynomial,
    "Flux2Klein": Flux2KleinSpec.teacache_polynomial,
    "Flux2Transformer2DModel": Flux2DevSpec.teacache_polynomial,
    "QwenImageTransformer2DModel": QwenImageSpec.teacache_polynomial,
    "ZImageTransformer2DModel": ZImageSpec.teacache_polynomial,
    "LongCatImageTransformer2DModel": LongCatSpec.teacache_polynomial,
    "SenseNovaU1ForCausalLM": SenseNovaSpec.teacache_polynomial,
    "HunyuanImage3Pipeline": HunyuanImageSpec.teacache_polynomial,
}
# The relative changes of the first modulated input, measured on the small trained FLUX.1.
INPUT_CHANGES = json.loads(Path(__file__).with_name("changes.json").read_text())


class FakeTransformer:
    """Each branch's modulated input changes as listed in `changes`. A residual encodes its branch and its step."""

    def __init__(self, *changes):
        self.input_scales, self.residuals = [np.cumprod([1, *np.add(series, 1)]) for series in changes], []

    def __call__(self, x, timestep, passes):
        step = len(self.residuals)

        def get_modulated_input(branch_index):
            return torch.tensor([1.0, -2.0], dtype=torch.float64) * self.input_scales[branch_index][step]

        def run_blocks(branch_indices):
            return [torch.tensor(100.0 * branch_index + step + 1) for branch_index in branch_indices]

        outputs = run_cached_blocks(
            self,
            [forward_pass.block_cache for forward_pass in passes],
            lambda _: torch.zeros(()),
            get_modulated_input,
            run_blocks,
        )
        self.residuals.append([float(output) for output in outputs])
        return torch.cat([x] * len(passes))

    def run_teacache(self, options, flags=""):
        line = f"flow --steps {len(self.input_scales[0])} --cfg-scale {len(self.input_scales)}"
        return run_with_cache(line, f"--cache-mode teacache --cache-option {options} {flags}", lambda _: self).cache


def simulate_reference_rule(changes, coefficients, threshold):
    """Return, for each step, the step (from 1) whose residual it uses. The first and last steps are computed."""
    sources, accumulated_change = [1], 0
    for step, change in enumerate(changes[:-1], start=2):
        accumulated_change += abs(
            sum(coefficient * change**power for power, coefficient in enumerate(reversed(coefficients)))
        )
        accumulated_change, source = (accumulated_change, sources[-1]) if accumulated_change < threshold else (0, step)
        sources.append(source)
    return [*sources, len(changes) + 1]


@pytest.mark.parametrize("name", UPSTREAM_POLYNOMIALS)
def test_polynomials_match_upstream(shared, name):
    [source] = shared.glob("sources/001_*")
    coefficient_text = re.search(rf'"{name}": \[(.*?)\]', source.read_text(), re.DOTALL)[1]
    assert UPSTREAM_POLYNOMIALS[name].coefficients == tuple(map(float, coefficient_text.replace(",", " ").split()))
    assert bool(UPSTREAM_POLYNOMIALS[name].fitted_family) == name.startswith(("Flux2", "ZImage"))


@pytest.mark.parametrize("threshold", [0.2, 0.4, 0.8])
@pytest.mark.parametrize(
    "polynomial", [Flux1Spec.teacache_polynomial, QwenImageSpec.teacache_polynomial, LongCatSpec.teacache_polynomial]
)
def test_each_branch_follows_the_reference_rule(polynomial, threshold):
    branches = INPUT_CHANGES[0], [4 * change for change in INPUT_CHANGES[1]]
    network, coefficients = FakeTransformer(*branches), ":".join(map(str, polynomial.coefficients))
    cache = network.run_teacache(f"coefficients={coefficients}" + f",threshold={threshold}" * (threshold != 0.2))
    first, second = (simulate_reference_rule(changes, polynomial.coefficients, threshold) for changes in branches)
    assert first != second and len(set(first)) < len(first)
    assert network.residuals == [
        [first_step, second_step + 100] for first_step, second_step in zip(first, second, strict=True)
    ]
    assert cache.reused_step_count == sum(
        max(pair) < step for step, pair in enumerate(zip(first, second, strict=True), start=1)
    )


def test_static_mask_overrides_all_but_the_first_and_last_steps():
    network = FakeTransformer([0.1] * 5)
    network.run_teacache("coefficients=9", "--scm-policy static --scm-mask 0,0,1,0,0,0")
    assert network.residuals == [[1], [1], [3], [3], [3], [6]]


def test_fit_mode_reuses_nothing_and_records_change_pairs():
    changes = [0.1, 0.3, 0.2]
    cache = FakeTransformer(changes).run_teacache("fit=1,threshold=1000")
    assert cache.reused_step_count == 0 and np.allclose(
        cache.change_pairs, list(zip(changes, [1, 1 / 2, 1 / 3], strict=True))
    )


def test_state_resets_when_the_network_is_reloaded():
    state, modulated_input = TeaCacheState([0], 1), torch.ones(2)
    state.lookup_residual(FakeTransformer(), modulated_input)
    state.store_residual(torch.tensor(math.inf))
    assert (
        state.lookup_residual(FakeTransformer(), modulated_input) is None
    )  # although the new network probably has the same id()


def test_fit_polynomial_recovers_the_coefficients():
    pairs = [(change, np.polyval(Flux1Spec.teacache_polynomial.coefficients, change)) for change in INPUT_CHANGES[0]]
    assert fit_polynomial([*pairs, (0.1, math.nan)]) == pytest.approx(Flux1Spec.teacache_polynomial.coefficients)
