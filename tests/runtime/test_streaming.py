from itertools import pairwise

import pytest

from sdcli.runtime.weight_streaming import WeightStream
from tests import tiny
from tests.sim.gpu import Simulation


@pytest.mark.parametrize("model", ["sd1", "sdxl"])
@pytest.mark.parametrize("prefetch", [True, False])
def test_each_segment_is_copied_once_per_pass_and_prefetched(sdcli, request, monkeypatch, model, prefetch):
    """Fails if a config lists weights in a different order than the network uses them."""
    activations, activate_segment = {}, WeightStream._activate_segment

    def record_activation(stream, segment_index):
        was_prefetched = segment_index in [slot.segment_index for slot in stream.slots]
        activations.setdefault(stream, []).append((segment_index, was_prefetched))
        return activate_segment(stream, segment_index)

    monkeypatch.setattr(WeightStream, "_activate_segment", record_activation)
    flags = ("-m", request.getfixturevalue(model), "--offload-to-cpu", *(() if prefetch else ("--disable-prefetch",)))
    with Simulation(tiny.GIB) as simulation:
        sdcli.render_image(*flags, "--steps", 3, machine=simulation.machine)
    _, diffusion, vae = activations
    for stream, pass_count in ((diffusion, 3), (vae, 1)):
        segment_indices, prefetched = zip(*activations[stream], strict=True)
        assert len(stream.segments) > 4 and list(segment_indices) == [*range(len(stream.segments))] * pass_count
        assert set(prefetched[1:]) == {prefetch}
    copies = [source for kind, source in simulation.gpus[0].events if kind == "copy"]
    assert len(copies) <= sum(len(records) + 3 for records in activations.values())
    assert all(first != second for first, second in pairwise(copies))
