"""Seeded mutations that keep a file syntactically valid, so that they reach the code that runs after parsing."""

import copy
import json
import math
import re
import struct

from sdcli.checkpoints.formats import SAFETENSORS_FORMATS

NUMBERS = (0, -1, 1, 2, 3, 7, 64, 1 << 31, 1 << 63, 10**400, 0.0, 1.0, 0.5, -2.5, 1e-320, 1e308, math.nan, math.inf)
TEXTS = ("", " ", "x", "1", "-", "..", "a\0b", "\ud800", "\x1b[2J", "9" * 5000, "<lora:", "{}", '{"a": 1}')
EDGE_CASE_VALUES = (
    *NUMBERS,
    *TEXTS,
    None,
    True,
    False,
    [],
    [0],
    [[]],
    [1, 2, 3],
    ["1", 0],
    ["x"],
    {},
    {"a": 1},
    {"": {}},
)


def iter_json_entries(tree):
    """Yield (container, key) for every value nested in `tree`."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from iter_json_entries(value)


def mutate_json(tree, rng, max_mutation_count=2):
    """Return a copy of `tree` with values removed, replaced by edge cases, or replaced by other values of `tree`."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.randint(1, max_mutation_count)):
        if not (entries := list(iter_json_entries(tree))):
            break
        (parent, key), (source_parent, source_key) = rng.choices(entries, k=2)
        if (random_value := rng.random()) < 0.1:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(
                source_parent[source_key] if random_value < 0.25 else rng.choice(EDGE_CASE_VALUES)
            )
    return tree


def read_safetensors_header(path):
    with open(path, "rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def write_mutated_safetensors(path, header, rng):
    """Write `header` as a valid sparse file with one tensor reshaped, retyped, duplicated, added or removed."""
    tensors = {name: dict(entry) for name, entry in header.items() if name != "__metadata__"}
    # Sample by name pattern: most tensors repeat per layer, but configurations are inferred from the unique ones.
    names_by_pattern = {re.sub(r"\d+", "", name): name for name in reversed(tensors)}
    entry = tensors[name := rng.choice(list(names_by_pattern.values()))]
    shape = list(entry["shape"]) or [1]
    match rng.randrange(6):
        case 0:
            shape[rng.randrange(len(shape))] = rng.choice((0, 1, 3, 1 << 16))
            entry["shape"] = shape
        case 1:
            entry["shape"] = rng.choice(([], [0], [0, 1 << 40], [1 << 40, 0], shape[1:], [*shape, 1], shape[::-1]))
        case 2:
            entry["dtype"] = rng.choice(list(SAFETENSORS_FORMATS))
        case 3:
            index_text = rng.choice(("99", "9" * 9, "9" * 30, "00", "\u0661", "-1"))
            tensors[re.sub(r"(?<=\.)\d+", index_text, name, count=1)] = entry
        case 4:
            suffix = rng.choice(("weight_scale", "SCB", "comfy_quant", "weight_norms", "weight.absmax", "qweight"))
            tensors[f"{name.rpartition('.')[0]}.{suffix}"] = {"dtype": "F32", "shape": rng.choice(([], shape[:1], [0]))}
        case _:
            del tensors[name]
    end = 0
    for key, tensor_entry in tensors.items():
        start, end = end, end + SAFETENSORS_FORMATS[tensor_entry["dtype"]].count_bytes(math.prod(tensor_entry["shape"]))
        tensors[key] = tensor_entry | {"data_offsets": [start, end]}
    text = json.dumps(tensors | {"__metadata__": header.get("__metadata__", {})}).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def mutate_sequence(items, rng):
    """Return a copy of `items` with up to three elements removed, duplicated or replaced by another element."""
    items = list(items)
    for _ in range(min(rng.randint(1, 3), len(items))):
        index = rng.randrange(len(items))
        items[index : index + 1] = rng.choice(([], [items[index]] * 2, [rng.choice(items)]))
    return items
