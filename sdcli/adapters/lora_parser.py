"""Parses an adapter file's tensors into weight deltas, for every supported trainer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sdcli.adapters.alphas import DeclaredScales
from sdcli.adapters.suffixes import Slots, group_tensors
from sdcli.checkpoints.tensors import Checkpoint, TensorRef
from sdcli.checkpoints.weight_delta import DeltaKind, FactoredMatrix, WeightDelta
from sdcli.errors import ModelLoadError

SCALAR_SLOTS = ("alpha", "multiplier", "on_input")
CHECKPOINT_SLOTS = {"weight", "bias", "alpha", "multiplier"}  # which match the names of some checkpoints too
# Slots that need no others: the parameter that each changes, and the kind of delta.
DENSE_SLOTS: dict[str, tuple[str, DeltaKind]] = {
    "weight": ("weight", "replacement"),
    "set_weight": ("weight", "replacement"),
    "bias": ("bias", "replacement"),
    "diff_bias": ("bias", "plain"),
    "diff_m": ("modulation", "plain"),
}


class Layer(NamedTuple):
    parameter: str  # weight, bias or modulation
    delta: WeightDelta
    is_scaled: bool = False  # by the module's alpha


class ParsedAdapter(NamedTuple):
    modules: dict[str, list[Layer]]  # keyed as the file names them; each with all of its tensors
    errors: dict[str, str]  # keyed by the name of a module, or of a tensor whose module is unknown
    is_adapter: bool  # False for a checkpoint or an embedding
    scales: DeclaredScales


def read_layers(source: Checkpoint) -> ParsedAdapter:
    grouping = group_tensors(source.tensors)
    modules, errors = {}, dict(grouping.errors)
    for module, slots in grouping.modules.items():
        try:
            modules[module] = _build_layers(dict(slots))
        except ValueError as error:
            errors[module] = str(error)
    is_adapter = any(slots.keys() - CHECKPOINT_SLOTS for slots in grouping.modules.values())
    scales = DeclaredScales(
        source, {module: layers[0].delta.rank for module, layers in modules.items() if layers[0].delta.rank}
    )
    return ParsedAdapter(_apply_declared_scales(scales, modules), errors, is_adapter, scales)


def _apply_declared_scales(scales: DeclaredScales, modules: dict[str, list[Layer]]) -> dict[str, list[Layer]]:
    """Scale the layers that are products of factors and have no scalar tensor."""
    factored = {
        module: layers[0].delta
        for module, layers in modules.items()
        if layers[0].delta.rank or layers[0].delta.kind == "kronecker"
    }
    scaled_modules = dict(modules)
    for module, delta in factored.items():
        if not delta.alpha:
            scale = scales.get_scale(module, delta)
            scaled_modules[module] = [
                layer._replace(delta=replace(layer.delta, scale=scale)) if layer.is_scaled else layer
                for layer in modules[module]
            ]
    return scaled_modules


def _validate_tensors(slots: Slots) -> None:
    for slot, ref in slots.items():
        if not ref.format.is_readable or not (ref.format.is_float or ref.format.is_packed or slot in SCALAR_SLOTS):
            raise ValueError(f"is stored as {ref.format.name}, which is not supported")
        if ref.element_count != 1 if slot in SCALAR_SLOTS else not (ref.shape and ref.element_count):
            raise ValueError(f"has a tensor of shape {list(ref.shape)}, which is invalid")


def _build_layers(slots: Slots) -> list[Layer]:
    """The algorithm's weight delta comes first. Each slot is removed as it is used, so that none is missed."""
    slots.pop("reshape_weight", None)  # the shape of a weight with added columns, which the factors have too
    _validate_tensors(slots)
    alpha, multiplier = (
        replace(slots.pop(slot), shape=(1,), strides=None) if slot in slots else None
        for slot in ("alpha", "multiplier")
    )
    layers = []
    if delta := _pop_delta(slots):
        if delta.kind == "rotation":
            delta = replace(delta, constraint=alpha)
        elif delta.rank and (alpha or multiplier):
            delta = replace(delta, alpha=multiplier or alpha, scale=1 if multiplier else 1 / delta.rank)
        layers += [Layer("weight", _pop_magnitude(delta, slots), True), *_pop_factor_biases(delta, slots)]
    for slot in [slot for slot in DENSE_SLOTS if slot in slots]:
        parameter, kind = DENSE_SLOTS[slot]
        # Only an additive delta can be combined with a replacement, since every delta reads the original weight.
        if not (parameter == "weight" and layers and layers[0].delta.reads_base):
            layers.append(Layer(parameter, WeightDelta(kind, (FactoredMatrix(slots.pop(slot)),))))
    if not layers:
        raise ValueError("lacks some of its tensors")
    if not all(layer.delta.is_consistent for layer in layers):
        raise ValueError("has tensors with incompatible shapes")
    if slots:
        raise ValueError(f"has conflicting or missing tensors: {min(slots)} is unused")
    return layers


def _pop_delta(slots: Slots) -> WeightDelta | None:
    """Return the weight delta, if the module has every tensor of one algorithm."""
    if {"up", "down"} <= slots.keys():
        return WeightDelta("plain", (FactoredMatrix(slots.pop("up"), slots.pop("down"), slots.pop("core", None)),))
    if {"embedding_A", "embedding_B"} <= slots.keys():  # PEFT's delta for a lookup table is (B @ A).T
        return WeightDelta(
            "plain", (FactoredMatrix(slots.pop("embedding_A").transpose(), slots.pop("embedding_B").transpose()),)
        )
    if "diff" in slots:
        return WeightDelta("plain", (FactoredMatrix(slots.pop("diff")),))
    if {"a1", "a2", "b1", "b2"} <= slots.keys():
        return _pop_glora_delta(slots)
    if "oft_blocks" in slots:
        return WeightDelta(
            "rotation", tuple(FactoredMatrix(slots.pop(slot)) for slot in ("oft_blocks", "rescale") if slot in slots)
        )
    if {"weight", "on_input"} <= slots.keys():
        return WeightDelta(
            "scaling", (FactoredMatrix(slots.pop("weight")),), by_input=_read_boolean(slots.pop("on_input"))
        )
    stem = "hada" if "hada_w1_a" in slots else "lokr"
    remaining_slots = dict(slots)
    first, second = (_pop_lycoris_matrix(remaining_slots, stem, factor_index) for factor_index in (1, 2))
    if not (first and second):
        return None
    for slot in slots.keys() - remaining_slots.keys():
        del slots[slot]
    return WeightDelta("hadamard" if stem == "hada" else "kronecker", (first, second))


def _pop_lycoris_matrix(slots: Slots, stem: str, factor_index: int) -> FactoredMatrix | None:
    name = f"{stem}_w{factor_index}"
    if stem == "lokr" and name in slots:
        return FactoredMatrix(slots.pop(name))
    if f"{name}_a" not in slots or f"{name}_b" not in slots:
        return None
    up, core = slots.pop(f"{name}_a"), slots.pop(f"{stem}_t{factor_index}", None)
    return FactoredMatrix(up.transpose() if core else up, slots.pop(f"{name}_b"), core)


def _pop_glora_delta(slots: Slots) -> WeightDelta:
    """GLoRA is `b1 @ b2 + W @ a1 @ a2`. Early LyCORIS numbered each pair in the opposite order."""
    a1, a2, b1, b2 = map(slots.pop, ("a1", "a2", "b1", "b2"))
    current_delta = WeightDelta("generalized", (FactoredMatrix(b1, b2, slots.pop("bm", None)), FactoredMatrix(a1, a2)))
    legacy_delta = WeightDelta(
        "generalized", (FactoredMatrix(b2, b1, current_delta.matrices[0].core), FactoredMatrix(a2, a1))
    )
    # The factors of a square weight fit in both orders, and the rank is then the smaller dimension.
    return min(current_delta, legacy_delta, key=lambda delta: (not delta.is_consistent, delta.rank))


def _pop_magnitude(delta: WeightDelta, slots: Slots) -> WeightDelta:
    """Return `delta` with DoRA's magnitude, if the module has one."""
    if delta.kind == "scaling":
        return delta
    if magnitude := slots.pop("dora_scale", None):
        return replace(delta, magnitude=magnitude, by_input=len(magnitude.shape) > 1 and magnitude.shape[0] == 1)
    return replace(delta, magnitude=slots.pop("row_magnitude", None))


def _pop_factor_biases(delta: WeightDelta, slots: Slots) -> Iterator[Layer]:
    """The biases of a LoRA's two factors add `up @ down_bias + up_bias`, at the LoRA's scale."""
    if delta.kind != "plain" or not delta.rank:
        return
    [factors] = delta.matrices
    if "up_bias" in slots:
        yield Layer("bias", replace(delta, matrices=(FactoredMatrix(slots.pop("up_bias")),)), True)
    if "down_bias" in slots and not factors.core:
        yield Layer("bias", replace(delta, matrices=(FactoredMatrix(factors.up, slots.pop("down_bias")),)), True)


def _read_boolean(ref: TensorRef) -> bool:
    """The only tensor data that planning reads: shapes do not tell which axis of a square weight (IA)^3 scales."""
    try:
        with ref.file.open("rb") as file:
            file.seek(ref.offset)
            return any(file.read(ref.span_bytes))
    except OSError as error:
        raise ModelLoadError(f"cannot read {ref.file}: {error.strerror}") from error
