"""The conversion report: sizes from the headers, and quantization errors once the file is written."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sdcli.conversion.tensor_plan import OutputTensor
from sdcli.planning.hardware_probe import MIB
from sdcli.quoting import escape_line

REPORTED_ERROR_COUNT = 5


def _summarize_sizes(output_tensors: Sequence[OutputTensor]) -> dict[str, Any]:
    quantized = [output for output in output_tensors if output.is_quantized]
    return {
        "tensors": len(output_tensors),
        "parameters": sum(output.element_count for output in output_tensors),
        "quantized_tensors": len(quantized),
        "quantized_parameters": sum(output.element_count for output in quantized),
        "packed_bytes": sum(output.nbytes for output in quantized),
        "row_norm_bytes": sum(output.scale_bytes for output in quantized if output.format.is_orbit),
        "scale_bytes": sum(output.scale_bytes for output in quantized if not output.format.is_orbit),
        "kept_bytes": sum(output.nbytes for output in output_tensors if not output.is_quantized),
        "source_bytes": sum(
            ref.format.count_bytes(ref.element_count) for output in output_tensors for ref in output.tensor.pieces
        ),
        "types": dict(Counter(output.format.name for output in output_tensors).most_common()),
    }


def summarize_conversion(output_tensors: Sequence[OutputTensor], errors: Sequence[float] | None) -> dict[str, Any]:
    """Return the per-component and per-tensor parts of the report. `errors` is None for a dry run."""
    components = dict.fromkeys(output.component for output in output_tensors)
    tensors: dict[str, dict[str, Any]] = {
        output.name: {"type": output.format.name, "shape": output.shape, "bytes": output.nbytes + output.scale_bytes}
        for output in output_tensors
    }
    if errors:
        for output, error in zip(output_tensors, errors, strict=True):
            tensors[output.name]["error"] = error if math.isfinite(error) else None
    lossy_names = [name for name, entry in tensors.items() if entry.get("error")]
    return {
        "components": {
            name: _summarize_sizes([output for output in output_tensors if output.component == name])
            for name in components
        },
        "worst": sorted(lossy_names, key=lambda name: -tensors[name]["error"])[:REPORTED_ERROR_COUNT],
        "tensors": tensors,
    }


def format_report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for name, sizes in report["components"].items():
        output_bytes = sum(sizes[f"{category}_bytes"] for category in ("packed", "row_norm", "scale", "kept"))
        type_counts = ", ".join(f"{count:,} {format_name}" for format_name, count in sizes["types"].items())
        size_change = f"{sizes['source_bytes'] / MIB:>9,.1f} to {output_bytes / MIB:>9,.1f} MiB"
        yield f"{name:<10} {sizes['parameters'] / 1e6:>9,.1f} M parameters  {size_change}  {type_counts}"
    if report["worst"]:
        yield "The largest errors:"
    for name in report["worst"]:
        yield f"  {report['tensors'][name]['error']:>7.2%}  {escape_line(name)}"
    yield f"{escape_line(report['output'])}{'' if report['written'] else ' would be'}: {report['file_bytes']:,} bytes"
