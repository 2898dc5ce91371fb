"""Builds video paths, and encodes frames as an animated WebP or, with PyAV, as an AVI, MP4 or WebM file."""

import importlib
import io
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdcli.errors import InvalidRequestError, OutputError
from sdcli.media.image_encoding import QUALITY, build_metadata_options
from sdcli.media.output_files import IMAGE_FORMATS, INVALID_FILE_NAMES, STDOUT, build_output_paths, has_index_pattern


class EncoderSettings(NamedTuple):
    codec: str
    pixel_format: str
    options: dict[str, str]


CONTAINERS = {
    ".avi": EncoderSettings("mjpeg", "yuvj420p", {"qmin": "2", "qmax": "2"}),
    ".mp4": EncoderSettings("libx264", "yuv420p", {"crf": "17"}),
    ".webm": EncoderSettings("libvpx-vp9", "yuv420p", {"crf": "20", "b": "0", "cpu-used": "4", "row-mt": "1"}),
}
BT601_COLORSPACE = 6  # the matrix that FFmpeg converts with; without this tag, players assume another at 720p
PYAV_ALTERNATIVES = "or end -o with .webp, or name frames as frame_%03d.png"


def is_video_output(path: Path, frame_count: int) -> bool:
    """Return whether `frame_count` frames are encoded as one video or animation at `path`."""
    return path.suffix.lower() in CONTAINERS or (frame_count > 1 and path.suffix.lower() == ".webp")


def build_video_paths(template: str, frame_count: int, video_count: int, first_index: int) -> list[Path]:
    """Return the paths of `video_count` videos, numbered from `first_index`, for the `-o` value `template`.

    A template with an index pattern saves each frame as an image, and is returned unexpanded.
    """
    stem, extension = os.path.splitext(template)
    is_container = extension.lower() in CONTAINERS
    if frame_count == 1 and not is_container:
        return build_output_paths(template, video_count, first_index)
    if has_index_pattern(stem):
        if is_container or video_count > 1:
            raise InvalidRequestError(
                "-o: a name with an index pattern saves the frames of one video, as .png, .jpg or .webp"
            )
        return [Path(stem + build_output_paths(template, 1, 0)[0].suffix)]
    if template == STDOUT:
        raise InvalidRequestError("-o -: stdout takes one image; pass a file name for a video")
    if os.path.basename(template) in (*INVALID_FILE_NAMES, *CONTAINERS) or os.path.isdir(template):
        raise InvalidRequestError(f"-o: '{template}' is not a file name; pass one such as output.webp")
    if not is_container and extension.lower() != ".webp":
        if extension and extension.lower() not in IMAGE_FORMATS:
            raise InvalidRequestError(
                f"-o: cannot write {extension} files; use the extension .webp, .mp4, .webm or .avi"
            )
        extension = ".avi"  # as in sd-cli
    if video_count == 1:
        return [Path(stem + extension)]
    return [Path(f"{stem}_{index}{extension}") for index in range(first_index, first_index + video_count)]


def _import_av(path: Path) -> Any:
    """Return the PyAV module. Raise OutputError if it is missing or lacks the codec for `path`."""
    try:
        av = importlib.import_module("av")
    except ImportError as error:
        raise OutputError(f"-o: writing {path} needs PyAV; run pip install av, {PYAV_ALTERNATIVES}") from error
    if (codec := CONTAINERS[path.suffix.lower()].codec) not in av.codecs_available:
        raise OutputError(f"-o: writing {path} needs {codec}, which this PyAV lacks; reinstall it, {PYAV_ALTERNATIVES}")
    return av


def check_encoder(path: Path) -> None:
    """Raise OutputError if the encoder for `path` is unavailable, so that a request fails before generation."""
    if path.suffix.lower() in CONTAINERS:
        _import_av(path)


def encode_video(frames: Sequence[Image.Image], path: Path, fps: int, parameters: str | None) -> bytes:
    """Return `frames` encoded in the format that the extension of `path` selects, with `parameters` embedded."""
    buffer = io.BytesIO()
    if path.suffix.lower() in CONTAINERS:
        _write_container(buffer, frames, path, fps, parameters)
    else:
        _write_webp(buffer, frames, fps, parameters)
    return buffer.getvalue()


def _write_webp(file: io.BytesIO, frames: Sequence[Image.Image], fps: int, parameters: str | None) -> None:
    # WebP durations are whole milliseconds. Rounding the timestamps keeps the error from accumulating.
    timestamps = (round(1000 * frame_index / fps) for frame_index in range(len(frames) + 1))
    durations = [end - start for start, end in pairwise(timestamps)]
    metadata_options = {} if parameters is None else build_metadata_options("WEBP", parameters)
    frames[0].save(
        file, "WEBP", save_all=True, append_images=frames[1:], duration=durations, quality=QUALITY, **metadata_options
    )


def _write_container(
    file: io.BytesIO, frames: Sequence[Image.Image], path: Path, fps: int, parameters: str | None
) -> None:
    av, encoder = _import_av(path), CONTAINERS[path.suffix.lower()]
    try:
        with av.open(file, "w", format=path.suffix.lower()[1:]) as container:
            if parameters is not None:
                container.metadata["comment"] = parameters
            stream = container.add_stream(encoder.codec, rate=fps, options=dict(encoder.options))
            codec = stream.codec_context
            codec.width, codec.height = frames[0].size
            codec.pix_fmt = encoder.pixel_format
            codec.colorspace = BT601_COLORSPACE
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OutputError(f"cannot encode {path}: {error}") from error
