"""The flags for output files, job files and embedded metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from sdcli.options.flag import Flag, make_number_parser, make_optional_int_parser, parse_path
from sdcli.options.scopes import (
    FILE_OUTPUT,
    GENERATION,
    IMAGE_OUTPUT,
    METADATA,
    FlagScope,
    require_flags,
)


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT

    output: Annotated[
        str | None,
        Flag(
            "--output -o",
            "An image, video or model file, or - (stdout); %03d is the index. Default: output.png.",
            "IMAGE",
            scope=FILE_OUTPUT,
        ),
    ] = None
    output_begin_idx: Annotated[
        int | None,
        Flag("--output-begin-idx", "The first index in numbered names.", "N", make_optional_int_parser(2**31)),
    ] = None
    overwrite_input: Annotated[
        bool, Flag("--overwrite-input", "Allow -o to replace a file that the command reads.", scope=FILE_OUTPUT)
    ] = False
    disable_image_metadata: Annotated[bool, Flag("--disable-image-metadata", "Do not embed the parameters.")] = False
    expect: Annotated[
        Path | None, Flag("--expect", "Exit 3 unless the output matches this image.", "IMAGE", parse_path)
    ] = None
    min_psnr: Annotated[
        float | None,
        Flag("--min-psnr", "The minimum PSNR for --expect. Default: 40.", "DB", make_number_parser(float, 0, 200)),
    ] = None


@dataclass(frozen=True)
class BatchOptions:
    """Batch jobs"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    jobs: Annotated[
        Path | None,
        Flag("--jobs", "A prompt per line (.txt, or - for stdin), or flags per line (.jsonl).", "JOBS", parse_path),
    ] = None
    resume: Annotated[bool, Flag("--resume", "Skip the images that an identical job has written.")] = False


@dataclass(frozen=True)
class MetadataOptions:
    """Metadata"""

    SCOPE: ClassVar[FlagScope] = METADATA

    image: Annotated[
        tuple[str, ...],
        Flag("--image", "For -M metadata: files, directories, or - for stdin.", "IMAGE", collects_values=True),
    ] = ()
    metadata_format: Annotated[
        str,
        Flag(
            "--metadata-format",
            "A report, or a command that reproduces the image.",
            choices=("text", "json", "command"),
        ),
    ] = "text"
    metadata_raw: Annotated[bool, Flag("--metadata-raw", "Add hex previews of undecoded data.")] = False
    metadata_brief: Annotated[bool, Flag("--metadata-brief", "Truncate long strings in the text report.")] = False
    metadata_all: Annotated[bool, Flag("--metadata-all", "List structural chunks too.")] = False
    from_image: Annotated[
        str | None, Flag("--from-image", "Use the settings embedded in an image.", "IMAGE", scope=GENERATION)
    ] = None
    model_dir: Annotated[
        Path,
        Flag(
            "--model-dir",
            "The search directory for the models of --from-image.",
            "DIR",
            parse_path,
            scope=require_flags("--from-image"),
        ),
    ] = Path()
