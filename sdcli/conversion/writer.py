"""Writes the output file. Each thread converts one tensor in row chunks that fit in the CPU cache."""

import logging
import math
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from sdcli.checkpoints.tensors import TensorRef
from sdcli.conversion.containers import FileLayout, get_scale_name
from sdcli.conversion.tensor_plan import OutputTensor
from sdcli.errors import InvalidRequestError
from sdcli.planning.hardware_probe import MIB
from sdcli.planning.placement import READ_CHUNK_BYTES
from sdcli.quantization import orbit
from sdcli.quantization.rows import decode_rows, get_torch_dtype
from sdcli.runtime.file_reading import read_bytes
from sdcli.runtime.heap import keep_heap
from sdcli.runtime.tensor_reading import iter_encoded_chunks, read_row_scales

log = logging.getLogger(__name__)

FLUSH_BYTES, PROGRESS_REPORT_COUNT = 64 * MIB, 10


class TensorWriter:
    def __init__(self, file: BinaryIO, layout: FileLayout) -> None:
        self.file, self.offsets, self.lock = file, dict(layout.offsets), threading.Lock()
        self.is_stopped, self.unflushed_bytes = False, 0

    def append_values(self, name: str, values: Tensor) -> None:
        """Write `values` after the data already written for the tensor `name`."""
        data = values.reshape(-1).view(torch.uint8).numpy().data
        with self.lock:
            if self.is_stopped:
                raise InterruptedError
            self.file.seek(self.offsets[name])
            self.offsets[name] += self.file.write(data)
            flush_count, self.unflushed_bytes = divmod(self.unflushed_bytes + len(data), FLUSH_BYTES)
        # Start writeback now, so that the final fsync has little left to flush.
        if flush_count and sys.platform == "linux":
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def append_scales(self, output: OutputTensor, scales: Tensor, is_first_chunk: bool) -> None:
        if output.scale_shape or is_first_chunk:
            values = scales if output.scale_shape else scales[0]
            self.append_values(get_scale_name(output), values.to(get_torch_dtype(output.scale_format)))

    @torch.inference_mode()  # inference mode is thread-local
    def write_tensor(self, output: OutputTensor) -> float:
        """Write `output`, and return its relative RMS error, or NaN if the source has non-finite values."""
        if output.is_copied or not output.element_count:
            for ref in output.tensor.pieces:
                self._copy_bytes(output, ref)
            return 0
        signal_energy = error_energy = 0.0
        for chunk_index, (rows, data, scales) in enumerate(iter_encoded_chunks(output.tensor, output.format)):
            self.append_values(output.name, data)
            if scales is not None:
                self.append_scales(output, scales, is_first_chunk=not chunk_index)
            signal_energy += _sum_squares(rows)
            error_energy += _sum_squares(decode_rows(output.format, data, scales).view(rows.shape) - rows)
        if math.isfinite(signal_energy) and not math.isfinite(error_energy):
            raise InvalidRequestError(
                f"{output.name} has values too large for {output.format.name}; set it to bf16 with --tensor-type-rules"
            )
        return math.sqrt(error_energy / signal_energy) if signal_energy else 0

    def _copy_bytes(self, output: OutputTensor, ref: TensorRef) -> None:
        start = ref.format.count_bytes(ref.element_offset)
        for offset in range(0, ref.span_bytes, READ_CHUNK_BYTES):
            data = torch.empty(min(READ_CHUNK_BYTES, ref.span_bytes - offset), dtype=torch.uint8)
            self.append_values(output.name, read_bytes(ref, start + offset, data))
        if ref.scales:
            self.append_scales(output, read_row_scales(ref), is_first_chunk=True)


def _sum_squares(values: Tensor) -> float:
    return float(values.view(-1) @ values.view(-1))


def write_file(
    file: BinaryIO,
    output_tensors: Sequence[OutputTensor],
    layout: FileLayout,
    thread_count: int | None,
    max_threads: int,
) -> list[float]:
    """Write `output_tensors` to `file` at the offsets in `layout`, and return the relative RMS error of each."""
    keep_heap()
    file.truncate(layout.nbytes)
    writer, torch_thread_count = TensorWriter(file, layout), torch.get_num_threads()
    for table in layout.tables:
        writer.append_values(
            table.name, orbit.get_codebook(*table) if table.bits else orbit.get_signed_permutation(table.width)
        )
    pool = ThreadPoolExecutor(min(thread_count or torch_thread_count, max_threads))
    total_count = sum(output.element_count for output in output_tensors) or 1
    should_log_progress = layout.nbytes > PROGRESS_REPORT_COUNT * FLUSH_BYTES
    errors, converted_count, report_count = [], 0, 0
    torch.set_num_threads(1)
    try:
        for output, error in zip(output_tensors, pool.map(writer.write_tensor, output_tensors), strict=True):
            errors.append(error)
            converted_count += output.element_count
            expected_report_count = converted_count * PROGRESS_REPORT_COUNT // total_count
            if should_log_progress and expected_report_count > report_count:
                report_count = expected_report_count
                log.info("%d%% converted", 100 * converted_count // total_count)
    finally:
        writer.is_stopped = True
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_thread_count)
    file.seek(0)
    file.write(layout.header)  # last, so that the partial file of a killed process is not a valid model
    return errors
