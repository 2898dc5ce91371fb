import pytest
import torch
from torch.testing import assert_close

from sdcli.sampling import rng as generators
from sdcli.sampling.brownian import BrownianPath
from sdcli.sampling.rng import Philox


def test_philox_matches_sd_cli():
    rng = Philox(42)
    for expected in ([0.1940, 2.1614, -0.1721, 0.8491], [0.1391, -0.1082, -0.7174, 0.7566]):
        assert rng.sample_normal((4,)).tolist() == pytest.approx(expected, abs=1e-4)


def test_philox_is_independent_of_chunk_size(monkeypatch):
    undivided = Philox(7).sample_normal((10, 10))
    monkeypatch.setattr(generators, "CHUNK_SIZE", 32)
    assert torch.equal(Philox(7).sample_normal((10, 10)), undivided)


def test_brownian_increments_are_independent_and_additive():
    noise = Philox(1).sample_normal((20_000,))
    path = BrownianPath(noise, 14.6)
    increments = torch.stack(
        [path.sample_increment(*interval) for interval in ((14.6, 9), (9, 5), (5, 0.031), (0.031, 0.03))]
    )
    assert_close(increments.cov(), torch.eye(4), atol=0.04, rtol=0)  # four standard errors
    undivided = BrownianPath(noise, 14.6).sample_increment(14.6, 5)
    assert_close(undivided * 9.6**0.5, increments[0] * 5.6**0.5 + increments[1] * 2)
    other_seed_increment = BrownianPath(Philox(2).sample_normal((20_000,)), 14.6).sample_increment(9, 5)
    assert abs((other_seed_increment * increments[1]).mean()) < 0.03
