"""Downloads `hf://OWNER/REPO[/FILE]` arguments. No other module accesses the network."""

import logging
import posixpath
from collections.abc import Collection
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from sdcli.checkpoints.directories import (
    COMPANIONS,
    get_sidecar_name,
    infer_role_name,
    is_shard_index,
    list_config_files,
    list_gguf_shards,
    select_weight_files,
)
from sdcli.checkpoints.files import read_json, read_shard_names
from sdcli.errors import ModelLoadError, SdcliError

log = logging.getLogger(__name__)


def download_model(address: str, required_roles: Collection[str] | None) -> Path:
    """Download the required files of `address` into the Hub's cache, and return the local file or directory.

    `required_roles` selects the networks of a diffusers directory; None selects all.
    """
    segments = address.removeprefix("hf://").strip("/").split("/")
    if len(segments) < 2 or not all(segments) or ".." in segments or "\\" in address:
        raise ModelLoadError(f"{address} is not of the form hf://OWNER/REPO[/FILE]")
    repo, repo_path = "/".join(segments[:2]), "/".join(segments[2:])
    try:
        return _download_files(address, repo, repo_path, required_roles)
    except SdcliError:
        raise
    except GatedRepoError as error:
        raise ModelLoadError(
            f"{address} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelLoadError(
            f"{address} was not found: check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the Hub's client propagates the exceptions of its HTTP library
        raise ModelLoadError(f"cannot download {address}: {str(error).strip().partition(chr(10))[0]}") from error


def _list_repo_files(repo: str) -> list[str]:
    try:
        # Not hub.list_repo_files, which retries for half a minute when offline.
        return [file.rfilename for file in hub.model_info(repo).siblings or ()]
    except Exception as error:
        # A cached model must remain usable offline.
        cached_repos = [entry for entry in _list_cached_repos() if entry.repo_id == repo and "main" in entry.refs]
        if not cached_repos:
            raise
        log.info("the Hub request failed (%s); using the cached copy of %s", type(error).__name__, repo)
        revision = cached_repos[0].refs["main"]
        return [file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files]


def _list_cached_repos() -> list[hub.CachedRepoInfo]:
    try:
        return [entry for entry in hub.scan_cache_dir().repos if entry.repo_type == "model"]
    except hub.CacheNotFound:
        return []


def _download_files(address: str, repo: str, repo_path: str, required_roles: Collection[str] | None) -> Path:
    repo_files = set(_list_repo_files(repo))
    is_file = repo_path in repo_files
    base_directory = posixpath.dirname(repo_path) if is_file else repo_path
    prefix = f"{base_directory}/" if base_directory else ""
    names = {name.removeprefix(prefix) for name in repo_files if name.startswith(prefix)}
    if not names:
        raise ModelLoadError(f"{address} was not found: {repo} has no file or directory named {repo_path}")
    weights = {"": posixpath.basename(repo_path)} if is_file else select_weight_files(address, names)
    config_names = {*list_config_files(weights).values(), *map(get_sidecar_name, weights.values())} & names

    def download_file(name: str) -> Path:
        return Path(hub.hf_hub_download(repo, posixpath.join(base_directory, name)))

    config_paths = {name: download_file(name) for name in sorted(config_names)}

    model_type = str(read_json(config_paths["config.json"]).get("model_type")) if "config.json" in config_paths else ""
    for name in sorted(names.intersection(COMPANIONS.get(model_type, ()))):
        download_file(name)

    def is_required(directory: str) -> bool:
        if required_roles is None or not directory:
            return True
        config_path = config_paths.get(f"{directory}/config.json")
        return infer_role_name(directory, read_json(config_path) if config_path else {}) in required_roles

    required_names = [name for directory, name in weights.items() if is_required(directory)]
    if not required_names:
        raise ModelLoadError(f"{address} contains none of the required networks")
    for name in required_names:
        path = download_file(name)
        root = path.parents[name.count("/")]
        for shard in read_shard_names(path) if is_shard_index(name) else list_gguf_shards(path.name):
            download_file(posixpath.join(posixpath.dirname(name), shard))
    return root / weights[""] if "" in weights else root
