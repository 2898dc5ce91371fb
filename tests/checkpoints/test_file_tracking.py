import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.errors import SdcliError
from sdcli.runtime.tensor_reading import read_tensor
from tests import stored

CPU = torch.device("cpu")
WRITERS = {
    "safetensors": save_file,
    "pickle": torch.save,
    "gguf": lambda tensors, path: stored.write_gguf(path, tensors, lambda _: "F32"),
}


@pytest.mark.parametrize("container", WRITERS)
def test_reopening_a_changed_file_does_not_validate_stale_references(container):
    WRITERS[container]({"a": torch.zeros(4)}, "weights")
    stale = open_checkpoint("-m", "weights").tensors["a"]
    WRITERS[container]({"a": torch.ones(4)}, "weights")
    os.utime("weights", ns=(1, 1))
    current = open_checkpoint("-m", "weights").tensors["a"]
    assert read_tensor(current, CPU).tolist() == [1] * 4
    with pytest.raises(SdcliError, match="weights has changed"):
        read_tensor(stale.slice_rows(0, 2), CPU)


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def test_files_of_a_directory_include_shards_index_and_configurations():
    for name in ("unet/config.json", "scheduler/scheduler_config.json", "model_index.json"):
        write_json(f"model/{name}", {})
    write_json("model/unet/model.safetensors.index.json", {"weight_map": {"a": "a.bin", "b": "b.bin"}})
    for name in "ab":
        save_file({name: torch.ones(1)}, f"model/unet/{name}.bin")
    expected = sorted(path for path in Path("model").rglob("*") if path.is_file())
    write_json("model/unrelated.json", {})
    assert sorted(open_checkpoint("-m", "model").files) == expected


def test_files_include_the_sidecar_and_only_the_tokenizer_that_is_read():
    save_file({"a": torch.ones(1)}, "plain.safetensors")
    save_file({"model.layers.0.mlp.experts.0.gate_and_up_proj.weight": torch.ones(1)}, "experts.safetensors")
    for name in ("plain.config.json", "tokenizer.json"):
        write_json(name, {})
    assert open_checkpoint("-m", "plain.safetensors").files == (Path("plain.safetensors"), Path("plain.config.json"))
    assert open_checkpoint("-m", "experts.safetensors").files == (Path("experts.safetensors"), Path("tokenizer.json"))
