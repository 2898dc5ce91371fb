"""Finds adapter files by the names that prompts use."""

import difflib
import os
from contextlib import suppress
from pathlib import Path

from sdcli.errors import ModelLoadError
from sdcli.options.tags import HOME_PREFIX

EXTENSIONS = (".gguf", ".safetensors", ".pt", ".ckpt")


def list_adapter_files(directory: Path) -> dict[str, Path]:
    """Return the adapter files in `directory`, keyed by lower-case stem. Earlier `EXTENSIONS` take precedence."""
    files = (path for path in directory.iterdir() if path.suffix.lower() in EXTENSIONS and os.path.isfile(path))
    return {path.stem.lower(): path for path in sorted(files, key=lambda path: -EXTENSIONS.index(path.suffix.lower()))}


def _resolve_name(name: str, directory: str | Path) -> Path:
    """Join `directory` and `name`, expanding `~` in both. `~draft`, without a separator, is a file name."""
    return Path(os.path.expanduser(directory), os.path.expanduser(name) if HOME_PREFIX.match(name) else name)


def find_adapter_file(name: str, directory: str | Path) -> Path | None:
    """Return the file `name`, as written or with one of `EXTENSIONS`, relative to `directory`."""
    return next(
        filter(os.path.isfile, (_resolve_name(name + extension, directory) for extension in ("", *EXTENSIONS))), None
    )


def resolve_lora_file(name: str, directory: str) -> Path:
    """Return the file of the LoRA `name` in `directory`, or raise an error that suggests a similar name."""
    if path := find_adapter_file(name, directory):
        return path
    expected_path, suggestion = _resolve_name(name, directory), "check the name, or set --lora-model-dir"
    with suppress(OSError):
        available_files = list_adapter_files(expected_path.parent)
        for stem in difflib.get_close_matches(expected_path.name.lower(), available_files, 1):
            suggestion = f"did you mean {available_files[stem].stem}?"
    raise ModelLoadError(f"the LoRA {name} is not in '{os.path.abspath(expected_path.parent)}'; {suggestion}")


def find_embedding_file(name: str, embedding_directory: Path | None) -> Path | None:
    """Return the file of `<embedding:name>`: relative to the working directory, or else to `embedding_directory`."""
    path = find_adapter_file(name, os.curdir)
    return find_adapter_file(name, embedding_directory) if embedding_directory and not path else path
