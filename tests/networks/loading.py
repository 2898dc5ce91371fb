"""Helpers that load a single network's file through the product's readers."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sdcli.checkpoints.files import read_weights
from sdcli.errors import SdcliError
from sdcli.families.parts import read_part, validate_part
from sdcli.families.prefixes import contains_network
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import Kernels
from sdcli.nn.scope import Scope, TensorSource
from sdcli.runtime.tensor_reading import read_into
from sdcli.specs.model_part import NetworkRole
from tests.tiny import write_sparse

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
on_both_kernels = pytest.mark.parametrize("kernels", [Kernels, CpuKernels])


class RecordingSource(TensorSource):
    """Records the order in which weights are fetched. Streaming requires the order that the config lists."""

    def __init__(self, tensors):
        super().__init__(tensors)
        self.fetched_weights = {}

    def load_weight(self, name):
        weight = super().load_weight(name)
        weight.fetch = lambda: self.fetched_weights.setdefault(name, self.tensors[name])
        return weight

    def is_fetch_order_valid(self):
        return bool(self.fetched_weights) and list(self.fetched_weights) == [
            name for name in self.tensors if name in self.fetched_weights
        ]


def _make_role(architecture):
    return NetworkRole("model", "diffusion", architecture, "network", ("control_model.",))


def read_network_part(architecture, path, settings=None):
    """Return the `Part` in the file `path`, asserting that its config lists every tensor."""
    source = replace(read_weights(Path(path)), settings={"network": json.loads(json.dumps(settings or {}))})
    assert contains_network(_make_role(architecture), source)
    part = read_part(_make_role(architecture), source)
    assert part.tensors.keys() == dict(part.config.iter_tensor_shapes()).keys()
    return validate_part(part)


def load_network(architecture, tensors, kernels=Kernels, settings=None, path="network.safetensors"):
    """Save `tensors` to `path`, read the file, and return the network's scope and config."""
    if path.endswith(".safetensors"):
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    else:
        torch.save(tensors, path)
    part = read_network_part(architecture, path, settings)
    weights = {name: read_into(torch.empty(tensor.shape), tensor) for name, tensor in part.tensors.items()}
    return Scope(RecordingSource(weights), kernels(torch.float32)), part.config


def read_published_config(shared, architecture, manifest_name):
    tensors = json.loads(gzip.decompress((shared / "manifests" / f"{manifest_name}.json.gz").read_bytes()))["tensors"]
    path = write_sparse("published.safetensors", {name: entry["shape"] for name, entry in tensors.items()})
    config = read_network_part(architecture, path).config
    Path(path).unlink()
    return config


def get_load_error(architecture, shapes):
    """Return the error message for loading a file with `shapes` as `architecture`."""
    with pytest.raises(SdcliError, match="rejected") as error_info:
        read_part(_make_role(architecture), read_weights(Path(write_sparse("rejected.safetensors", shapes))))
    return str(error_info.value)
