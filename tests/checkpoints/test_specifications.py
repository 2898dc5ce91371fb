"""Files that are valid but unusual, files that are invalid, and files that exceed the limits."""

import collections
import json
import struct
import zipfile
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr
from sdcli.checkpoints import files, limits, unpickling
from sdcli.checkpoints import gguf as gguf_reader
from sdcli.checkpoints.files import read_json, read_shard_names, read_weights
from sdcli.checkpoints.hashes import make_lora_hash
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.errors import SdcliError
from sdcli.runtime.tensor_reading import read_tensor
from tests import tiny
from tests.checkpoints.test_files import IDENTICAL_PSNR, save_legacy_pickle

PATH = Path("model")


def make_header_entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


def build_safetensors(header, padding=b""):
    text = json.dumps(header).encode() + padding
    return struct.pack("<Q", len(text)) + text + bytes(range(16))


def encode_gguf_string(text):
    return struct.pack("<Q", len(text)) + text


def build_gguf(*keys, shape=(32,), type_id=0):
    """Return a GGUF with one tensor. Each of `keys` is a name, a type ID and the encoded value."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys))
    header += b"".join(
        encode_gguf_string(name) + struct.pack("<I", value_type_id) + value for name, value_type_id, value in keys
    )
    return (
        header
        + encode_gguf_string(b"a")
        + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, 0)
        + bytes(512)
    )


def build_zipped_pickle(pickle):
    with zipfile.ZipFile(PATH, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + pickle)
    return PATH.read_bytes()


def read_checkpoint_bytes(data):
    PATH.write_bytes(data)
    return read_weights(PATH)


def read_tensor_values(checkpoint):
    return {name: read_tensor(ref).tolist() for name, ref in checkpoint.tensors.items()}


@pytest.mark.parametrize("padding", [b"", b"   ", b"\0\0\0"])
def test_safetensors_reader_accepts_padding_gaps_scalars_and_empty_tensors(padding, caplog):
    header = {
        "b": make_header_entry(5, 7),
        "scalar": make_header_entry(1, 2, []),
        "empty": make_header_entry(6, 6, [3, 0]),
    }
    assert read_tensor_values(read_checkpoint_bytes(build_safetensors(header, padding))) == {
        "b": [5, 6],
        "scalar": 1,
        "empty": [[], [], []],
    }
    assert not caplog.text


def test_overlapping_tensors_load_with_a_warning(sdcli):
    PATH.write_bytes(build_safetensors({"a": make_header_entry(0, 4), "b": make_header_entry(3, 5)}))
    assert "the bytes of a overlap those of b" in sdcli.expect_success("-M", "inspect", "-m", PATH).err


def test_non_string_metadata_is_converted_or_ignored():
    metadata = {"_quantization_metadata": {"layers": {}}, "rank": 4}
    assert read_checkpoint_bytes(build_safetensors({"__metadata__": metadata})).metadata["rank"] == "4"
    assert read_checkpoint_bytes(build_safetensors({"__metadata__": ["a"]})).metadata == {}


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "float8_e4m3fnuz", "complex64", "float4_e2m1fn_x2"])
def test_unreadable_dtype_has_correct_size(dtype):
    save_file({"a": torch.zeros(3, 8, dtype=torch.uint8).view(getattr(torch, dtype))}, PATH)
    [ref] = read_weights(PATH).tensors.values()
    assert (ref.format.is_readable, ref.span_bytes) == (False, 24)
    with pytest.raises(SdcliError, match="incomplete"):
        read_checkpoint_bytes(PATH.read_bytes()[:-1])


def test_unsupported_quantization_has_correct_size():
    save_file({"a.weight": torch.zeros(4, 8, dtype=torch.uint8), "a.weight_scale_2": torch.ones(1)}, PATH)
    [ref] = read_weights(PATH).tensors.values()
    assert (ref.format.is_readable, ref.span_bytes) == (False, 32)


def write_gguf(writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_reader_accepts_custom_alignment_and_every_value_type():
    writer = gguf.GGUFWriter(PATH, "llama")
    writer.add_custom_alignment(256)
    for value_type in set(gguf.GGUFValueType) - {gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY}:
        writer.add_key_value(f"one.{value_type.name}", 1, value_type)
        writer.add_key_value(f"many.{value_type.name}", [1] * 20, gguf.GGUFValueType.ARRAY, value_type)
    writer.add_array("nested", [["a", "猫"], ["b"] * 20])
    writer.add_head_count(3)
    write_gguf(writer, {"a": torch.ones(3), "b": torch.arange(6.0).view(2, 3)})
    checkpoint = read_weights(PATH)
    assert read_tensor_values(checkpoint) == {"a": [1, 1, 1], "b": [[0, 1, 2], [3, 4, 5]]}
    assert checkpoint.settings == {"": {"num_attention_heads": 3, "model_type": "llama"}}


def test_split_gguf_loads_from_any_shard_or_its_directory(sdcli, sd1):
    Path("parts").mkdir()
    writer = gguf.GGUFWriter("parts/a.gguf", "sd1", split_max_tensors=len(tensors := load_file(sd1)) // 2 + 1)
    writer.add_string("general.sdcli_config", json.dumps(tiny.SETTINGS))
    write_gguf(writer, tensors)
    first, second = sorted(Path("parts").iterdir())
    assert compute_psnr(sdcli.render_image("-m", second), sdcli.render_image("-m", sd1)) == IDENTICAL_PSNR
    assert open_checkpoint("-m", "parts").tensors.keys() == tensors.keys()
    second.unlink()
    assert "the shard a-00002-of-00002.gguf" in sdcli.expect_failure("-m", first)


def test_a_split_gguf_whose_first_file_has_no_tensors_is_read_with_its_settings():
    writer = gguf.GGUFWriter("a.gguf", "llama", split_max_tensors=1, small_first_shard=True)
    writer.add_head_count(3)
    write_gguf(writer, {name: torch.ones(4, 4) for name in ("token_embd.weight", "blk.0.attn_q.weight")})
    settings = open_checkpoint("--llm", "a-00001-of-00003.gguf").settings
    assert settings == {"": {"num_attention_heads": 3, "model_type": "llama"}}


INVALID_FILES = {
    "ends inside its header": [
        build_safetensors({"a": make_header_entry(0, 4)})[:30],
        build_gguf((b"k", 8, struct.pack("<Q", 1 << 62))),
    ],
    "disagrees with its shape": [
        build_safetensors({"a": make_header_entry(0, 4, [5])}),
        build_safetensors({"a": make_header_entry(4, 0, [4])}),
    ],
    "not a non-negative 63-bit integer": [
        build_safetensors({"a": make_header_entry(0, 0, [0, 1 << 63])}),
        build_safetensors({"a": make_header_entry(0, 4, [4.0])}),
        build_gguf((b"general.alignment", 6, struct.pack("<f", 32))),
        build_gguf((b"general.alignment", 5, struct.pack("<i", -32))),
    ],
    "ends inside a block of Q8_0": [build_gguf(shape=(33,), type_id=8)],
    "big-endian": [b"GGUF" + struct.pack(">IQQ", 3, 0, 0)],
    "GGUF version 1": [b"GGUF" + struct.pack("<IQQ", 1, 0, 0)],
    "more than 100,000 tensors": [
        b"GGUF" + struct.pack("<IQQ", 3, 100_001, 0),
        build_safetensors(dict.fromkeys(range(100_001), 0)),
    ],
    "more than 8 dimensions": [build_safetensors({"a": make_header_entry(0, 1, [1] * 9)}), build_gguf(shape=(1,) * 9)],
    "more than 1,000 characters": [build_safetensors({"a" * 1001: make_header_entry(0, 1)})],
    "more than 64 levels": [
        build_safetensors({"__metadata__": {"general.sdcli_config": "[" * 100_000}}),
        build_gguf((b"k", 9, struct.pack("<IQ", 9, 1) * 65)),
    ],
}


@pytest.mark.parametrize("expected_message", INVALID_FILES)
def test_invalid_header_is_rejected_with_reason(sdcli, expected_message):
    for data in INVALID_FILES[expected_message]:
        PATH.write_bytes(data)
        assert expected_message in sdcli.expect_failure("-M", "inspect", "-m", PATH)


def test_header_size_is_checked_before_reading():
    for start in (struct.pack("<Q", 100_000_001) + b"{", build_gguf((b"k", 9, struct.pack("<IQ", 0, 100_000_000)))):
        with PATH.open("wb") as file:
            file.write(start)
            file.truncate(200_000_000)
        with pytest.raises(SdcliError, match="more than 100,000,000 bytes of header"):
            read_weights(PATH)


def test_value_instruction_and_tensor_limits_are_enforced(monkeypatch):
    monkeypatch.setattr(gguf_reader, "MAX_METADATA_VALUES", 8)
    with pytest.raises(SdcliError, match="more than 8 values"):
        read_checkpoint_bytes(build_gguf((b"k", 9, struct.pack("<IQ", 0, 8) + bytes(8))))
    monkeypatch.setattr(unpickling, "MAX_INSTRUCTIONS", 8)
    with pytest.raises(SdcliError, match="more than 8 pickle instructions"):
        read_checkpoint_bytes(build_zipped_pickle(b"N" * 8 + b"."))
    for name in "ab":
        Path(name).write_bytes(build_safetensors({name: make_header_entry(0, 1)}))
    Path("index.json").write_text('{"weight_map": {"a": "a", "b": "b"}}')
    monkeypatch.setattr(files, "MAX_TENSORS", 1)
    with pytest.raises(SdcliError, match="more than 1 tensors"):
        read_weights(Path("index.json"))


@pytest.mark.parametrize(
    "pickle",
    [b"}r\xff\xff\xff\x7f.", b"})" + b"\x85" * 200_000 + b"Ns.", b"})" + b"q\0h\0\x86" * 80 + b"Ns."],
    ids=["huge memo index", "deeply nested key", "exponential key"],
)
def test_resource_exhausting_pickle_is_parsed_safely(pickle):
    assert read_checkpoint_bytes(build_zipped_pickle(pickle)).tensors == {}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("legacy", [False, True])
def test_every_pickle_protocol_is_read_and_trainer_state_is_ignored(protocol, legacy):
    annotated_tensor = torch.ones(2)
    annotated_tensor.note = "a tensor with attributes"
    state_dict = collections.defaultdict(list, marked=annotated_tensor, wide=torch.ones(1).expand(3))
    trainer_state = [
        {1, 2},
        frozenset("a"),
        b"bytes",
        bytearray(2),
        1 << 80,
        0.5,
        Path("a"),
        torch.Size([1]),
        torch.half,
    ]
    content = {"state_dict": state_dict, 7: trainer_state, "network": torch.nn.ReLU()}
    torch.save(content, PATH, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    assert read_tensor_values(read_weights(PATH)) == {"marked": [1, 1], "wide": [1, 1, 1]}


@pytest.mark.parametrize("save", [torch.save, save_legacy_pickle])
def test_weights_are_found_beside_settings_and_unknown_types_and_in_a_shared_parameter_dict(save):
    vectors, unsupported_tensor = torch.nn.ParameterDict({"*": torch.ones(2)}), torch.zeros(2).to(torch.float8_e4m3fnuz)
    save(
        {
            "model": collections.OrderedDict(layers=2),
            "odd": unsupported_tensor,
            "earlier": vectors,
            "string_to_param": vectors,
        },
        PATH,
    )
    assert read_tensor_values(read_weights(PATH)) == {"*": [1, 1]}


def test_wrong_checksum_is_rejected_and_omitted_checksum_is_accepted(request):
    torch.save({"name": torch.ones(1)}, PATH)
    with pytest.raises(SdcliError, match="checksum"):
        read_checkpoint_bytes(PATH.read_bytes().replace(b"name", b"lame"))
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    torch.save({"name": torch.ones(1)}, PATH)
    assert read_tensor_values(read_weights(PATH)) == {"name": [1]}


@pytest.mark.parametrize("save", [torch.save, save_legacy_pickle])
def test_pickled_module_is_rejected(save):
    save(torch.nn.Linear(1, 1), PATH)
    with pytest.raises(SdcliError, match="Python object"):
        read_weights(PATH)


def test_read_json_enforces_depth_and_size_limits():
    def read_nested_json(depth):
        PATH.write_text('{"a":' * depth + "1" + "}" * depth)
        return read_json(PATH)

    assert read_nested_json(limits.MAX_DEPTH)
    with pytest.raises(SdcliError, match="more than 64 levels"):
        read_nested_json(limits.MAX_DEPTH + 1)
    PATH.write_text(json.dumps({"seed": 2**64 - 1, "huge": 10**400}), "utf-16")
    assert read_json(PATH) == {"seed": 2**64 - 1, "huge": float("inf")}
    with PATH.open("wb") as file:
        file.truncate(50_000_001)
    with pytest.raises(SdcliError, match="more than 50,000,000 bytes"):
        read_json(PATH)


@pytest.mark.parametrize("name", ["/a", "\\a", "C:a", "a\\..\\..\\b", "//host/share/a"])
def test_shard_path_outside_directory_is_rejected_in_any_path_syntax(name):
    PATH.write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(SdcliError, match="outside its directory"):
        read_shard_names(PATH)


def test_directory_accepts_uppercase_extension_and_ignores_apple_double_files():
    Path("A.SAFETENSORS").write_bytes(build_safetensors({"a": make_header_entry(0, 1)}))
    Path("._A.safetensors").write_bytes(b"\0\5\x16\7")
    assert open_checkpoint("-m", ".").tensors.keys() == {"a"}


def test_a_configuration_without_sections_describes_the_only_network():
    PATH.write_bytes(build_safetensors({"a": make_header_entry(0, 1)}))
    Path("model.config.json").write_text('{"rope_parameters": {"rope_theta": 2}}')
    assert open_checkpoint("-m", str(PATH)).settings == {"": {"rope_parameters": {"rope_theta": 2}}}


def test_lora_hash_does_not_depend_on_extension():
    data = build_zipped_pickle(b"}.")
    for name in ("a.pt", "a.safetensors"):
        Path(name).write_bytes(data)
    assert make_lora_hash(Path("a.safetensors")).compute_value() == make_lora_hash(Path("a.pt")).compute_value()
