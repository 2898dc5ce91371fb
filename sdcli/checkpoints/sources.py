"""Opens the checkpoint that a model argument names: `demo`, a Hub address, a directory or a file."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from sdcli.checkpoints.directories import (
    COMPANION_TENSORS,
    COMPANIONS,
    DEMO_NAME,
    NETWORK_DIRECTORIES,
    get_sidecar_name,
    list_config_files,
    select_weight_files,
)
from sdcli.checkpoints.files import read_json, read_weights
from sdcli.checkpoints.settings import UNSECTIONED, merge_settings, split_sections
from sdcli.checkpoints.tensors import Checkpoint, Settings, TensorIndex
from sdcli.errors import ModelLoadError, SdcliError

DEMO_PATH = Path(__file__).parent.parent / "demo" / DEMO_NAME
DENOISER_SECTIONS = ("unet", "transformer")


def open_checkpoint(flag: str, argument: str, required_roles: Collection[str] | None = None) -> Checkpoint:
    """Read the headers and configuration of `argument`, the value of `flag`.

    `required_roles` selects the networks to download from a diffusers repository; None selects all.
    """
    try:
        path = _resolve_path(argument, required_roles)
        if path.is_dir():
            return _open_directory(path)
        if path.is_file():
            return _open_file(path)
        raise ModelLoadError(f"{argument} is not a regular file" if path.exists() else f"{argument} was not found")
    except OSError as error:
        raise ModelLoadError(f"{flag}: cannot read {error.filename or argument}: {error.strerror}") from error
    except SdcliError as error:
        raise error.add_prefix(f"{flag}: ") from error


def _resolve_path(argument: str, required_roles: Collection[str] | None) -> Path:
    if argument.startswith("hf://"):
        from sdcli.checkpoints.hub import download_model

        return download_model(argument, required_roles)
    path = DEMO_PATH if argument == "demo" else Path(argument)
    return path.parent if path.name == "model_index.json" and path.exists() else path


def _find_config_files(directory: Path, weights: dict[str, str]) -> dict[str, Path]:
    paths = {section: directory / name for section, name in list_config_files(weights).items()}
    return {section: path for section, path in paths.items() if path.is_file()}


def _find_companion_files(checkpoint: Checkpoint) -> list[Path]:
    """Return the other files that a family reads: the original YAML configuration and tokenizer files."""
    tokenizer_paths = (
        checkpoint.path.with_name(file_name)
        for model_type, tensor_name in COMPANION_TENSORS.items()
        if any(name.endswith(tensor_name) for name in checkpoint.tensors)
        for file_name in COMPANIONS[model_type]
    )
    return [path for path in (checkpoint.path.with_suffix(".yaml"), *tokenizer_paths) if path.is_file()]


def _open_file(path: Path) -> Checkpoint:
    checkpoint = read_weights(path)
    sidecar = path.with_name(get_sidecar_name(path.name))
    if sidecar.is_file():
        config_files, settings = [sidecar], split_sections(read_json(sidecar))
    else:
        config_files = list(_find_config_files(path.parent, {UNSECTIONED: path.name}).values())
        settings = {UNSECTIONED: read_json(config_files[0])} if config_files else {}
    files = (*checkpoint.files, *config_files, *_find_companion_files(checkpoint))
    return replace(checkpoint, settings=merge_settings(checkpoint.settings, settings), files=files)


def _open_directory(path: Path) -> Checkpoint:
    directories = [
        directory for directory in (path, *(path / name for name in NETWORK_DIRECTORIES)) if directory.is_dir()
    ]
    names = {entry.relative_to(path).as_posix() for directory in directories for entry in directory.iterdir()}
    weights = select_weight_files(str(path), names)
    if "" in weights:
        return _open_file(path / weights[""])
    networks = {section: read_weights(path / name) for section, name in weights.items()}
    tensors: TensorIndex = {}
    embedded_settings: dict[str, Settings] = {}
    for section, network in networks.items():
        tensors |= {f"{section}.{name}": ref for name, ref in network.tensors.items()}
        if settings := network.settings.get(section) or network.settings.get(UNSECTIONED):
            embedded_settings[section] = settings
    config_files = _find_config_files(path, weights)
    file_settings = {section: read_json(config_file) for section, config_file in config_files.items()}
    metadata = next((networks[section].metadata for section in DENOISER_SECTIONS if section in networks), {})
    files = (*(file for network in networks.values() for file in network.files), *config_files.values())
    return Checkpoint(path, tensors, metadata, merge_settings(embedded_settings, file_settings), files)
