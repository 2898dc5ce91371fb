from contextlib import nullcontext

import pytest

from sdcli.planning.hardware_probe import probe_machine
from tests.sim.gpu import Simulation
from tests.tiny import GIB


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    """A simulated or a real GPU machine. Running the same tests on both validates the simulation."""
    simulation = Simulation(GIB, GIB) if request.param == "simulated" else None
    test_machine = simulation.machine if simulation else probe_machine()
    if not test_machine.gpus:
        pytest.skip("no GPU")
    with simulation or nullcontext():
        yield test_machine
