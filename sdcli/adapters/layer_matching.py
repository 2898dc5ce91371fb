"""Matches an adapter's layers to rows of the model's tensors. A layer is applied completely and once, or not at all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from typing import NamedTuple

from sdcli.adapters.key_matching import LayerLocator, Location
from sdcli.adapters.lora_parser import Layer, ParsedAdapter
from sdcli.checkpoints.tensors import FusedTensor
from sdcli.checkpoints.weight_delta import WeightDelta, get_matrix_shape
from sdcli.specs.model_part import ModelPart

# A control LoRA adds input columns to this weight, and a plain LoRA leaves any added columns unchanged.
INPUT_PROJECTION_KEY = "img_in.weight"
FUSED_QKV_MLP_NAME = ".linear1."  # Q, K and V, each square, and then the feed-forward's input
MAX_SUFFIX_COMPONENTS = 3


class Match(NamedTuple):
    location: Location
    rows: range  # the rows of the model's tensor that the delta covers
    delta: WeightDelta
    applied_rows: tuple[range, ...]  # those of `rows` that no other name of the layer changes


class MatchResult(NamedTuple):
    matches: dict[str, list[Match]]  # by module
    errors: dict[str, str]  # by module, or by tensor
    unused_count: int  # of the layers that the model never runs
    duplicate_count: int  # of the layers that are applied under another name


def match_layers(adapter: ParsedAdapter, locator: LayerLocator, parts: Mapping[str, ModelPart]) -> MatchResult:
    matches, failures = {}, dict(adapter.errors)
    for module, layers in adapter.modules.items():
        try:
            matches[module] = [_match_layer(module, layer, locator, parts) for layer in layers]
        except ValueError as error:
            failures[module] = str(error)
    errors = {name: reason for name, reason in failures.items() if not locator.is_unused(name)}
    # An incomplete layer is reported once, under the name of the tensor that cannot be used.
    incomplete_modules = _find_incomplete_modules(matches, _locate_errors(errors, adapter, locator))
    complete_matches = {module: layers for module, layers in matches.items() if module not in incomplete_modules}
    unique_matches = dict(_remove_duplicates(complete_matches))
    return MatchResult(unique_matches, errors, len(failures) - len(errors), len(complete_matches) - len(unique_matches))


def _match_layer(module: str, layer: Layer, locator: LayerLocator, parts: Mapping[str, ModelPart]) -> Match:
    if (location := locator.locate_module(module, layer.parameter)) is None:
        subject = "is" if layer.parameter == "weight" else f"has a {layer.parameter} that is"
        raise ValueError(f"{subject} not in this model")
    tensor = parts[location.role].tensors[location.target.name]
    delta = layer.delta.reshape_like(tensor.shape)
    rows, column_count = _locate_rows(location, tensor, delta.shape[0]), get_matrix_shape(tensor.shape)[1]
    delta = delta.bind_shape(len(rows), column_count)
    column_counts = sorted((column_count, delta.shape[1]))
    is_resizable = (
        location.target.name == INPUT_PROJECTION_KEY
        and column_counts[1] % column_counts[0] == 0
        and delta.kind != "scaling"
    )
    if delta.shape[0] != len(rows) or (delta.shape[1] != column_count and not is_resizable):
        raise ValueError(f"is {delta.shape[0]}x{delta.shape[1]}, and the model's is {len(rows)}x{column_count}")
    if not delta.is_consistent:
        raise ValueError("has tensors with incompatible shapes")
    return Match(location, rows, delta, (rows,))


def _locate_rows(location: Location, tensor: FusedTensor, row_count: int) -> range:
    """Return the rows of `tensor` that `location` names. `row_count` is the delta's, or 0 if it is undetermined."""
    total_row_count, column_count = get_matrix_shape(tensor.shape)
    has_mlp_rows = FUSED_QKV_MLP_NAME in location.target.name
    if not (piece_count := location.piece_count):
        return range(row_count if has_mlp_rows and row_count == 3 * column_count < total_row_count else total_row_count)
    sizes = [piece.shape[0] for piece in tensor.pieces]
    if len(sizes) != piece_count:  # fused in its file: equal parts, or square ones and then a feed-forward's
        is_even = row_count * piece_count == total_row_count or not has_mlp_rows
        size = total_row_count // piece_count if is_even else min(column_count, total_row_count // piece_count)
        sizes = [size] * (piece_count - 1) + [total_row_count - size * (piece_count - 1)]
    start = sum(sizes[: location.target.piece])
    return range(start, start + sizes[location.target.piece])


def _locate_errors(names: Iterable[str], adapter: ParsedAdapter, locator: LayerLocator) -> Iterator[Location]:
    """Yield the layer that each rejected module or tensor belongs to, if the model has it."""
    for name in names:
        # An unknown suffix stays in the name, and one that ends in `.weight` looks like a replacement for a submodule.
        may_have_suffix = all(layer.delta.kind == "replacement" for layer in adapter.modules.get(name, ()))
        prefixes = [name.rsplit(".", count)[0] for count in range(MAX_SUFFIX_COMPONENTS * may_have_suffix + 1)]
        queries = [*((prefix, "weight") for prefix in prefixes), *((prefix, "modulation") for prefix in prefixes[:2])]
        if location := next(filter(None, starmap(locator.locate_module, queries)), None):
            yield location


def _find_incomplete_modules(matches: Mapping[str, list[Match]], error_locations: Iterable[Location]) -> set[str]:
    """Return each module whose layer has a further tensor, under any name, that cannot be used."""

    def get_layer_key(location: Location) -> tuple[str, str]:
        return location.role, location.target.name.removesuffix(".weight").removesuffix(".bias")

    invalid_locations = defaultdict(list)
    for location in error_locations if matches else ():
        invalid_locations[get_layer_key(location)].append(location)
    return {
        module
        for module, layers in matches.items()
        for match in layers
        for location in invalid_locations.get(get_layer_key(match.location), ())
        if not (location.piece_count and match.location.piece_count)
        or location.target.piece == match.location.target.piece
    }


def _subtract_rows(rows: range, assigned_rows: Iterable[range]) -> tuple[range, ...]:
    remaining = [rows]
    for assigned in assigned_rows:
        remaining = [
            side
            for part in remaining
            for side in (
                range(part.start, min(part.stop, assigned.start)),
                range(max(part.start, assigned.stop), part.stop),
            )
            if side
        ]
    return tuple(remaining)


def _remove_duplicates(matches: Mapping[str, list[Match]]) -> Iterator[tuple[str, list[Match]]]:
    """Give each row to one module. Separate projections take precedence over a fused one, then longer names."""
    assigned_rows: dict[tuple[str, str], list[range]] = defaultdict(list)
    for module in sorted(matches, key=lambda name: (len(matches[name][0].rows), -len(name), name)):
        keys = [(match.location.role, match.location.target.name) for match in matches[module]]
        remaining = [
            match._replace(applied_rows=_subtract_rows(match.rows, assigned_rows[key]))
            for key, match in zip(keys, matches[module], strict=True)
        ]
        for key, match in zip(keys, remaining, strict=True):
            assigned_rows[key].append(match.rows)
        if remaining := [match for match in remaining if match.applied_rows]:
            yield module, remaining
