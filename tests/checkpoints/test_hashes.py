import hashlib
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sdcli.checkpoints import hashes
from sdcli.checkpoints.files import read_weights


@pytest.fixture(autouse=True)
def treat_every_file_as_large(monkeypatch):
    monkeypatch.setattr(hashes, "MAX_SYNCHRONOUS_BYTES", 0)


def compute_in_background(path):
    model_hash = hashes.make_model_hash(path)
    model_hash.start_computing()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        if "_compute_in_background" in thread.name:
            thread.join()
    return model_hash.value


def test_hash_of_large_file_is_cached_until_file_changes():
    path = Path("model")
    for content in (b"first", b"second"):
        path.write_bytes(content)
        expected = hashlib.sha256(content).hexdigest()[:10]
        assert hashes.make_model_hash(path).value is None
        assert compute_in_background(path) == expected
        assert hashes.make_model_hash(path).value == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other cache directories")
def test_cache_directory_is_xdg_cache_home_or_else_in_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    hashes.CacheEntry("hashes", "key").write_text("first")
    monkeypatch.delenv("XDG_CACHE_HOME")
    hashes.CacheEntry("hashes", "key").write_text("second")
    assert [path.read_text() for path in (tmp_path / "xdg/sdcli/hashes").iterdir()] == ["first"]
    assert [path.read_text() for path in (tmp_path / "home/.cache/sdcli/hashes").iterdir()] == ["second"]


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other cache directories")
def test_cache_is_disabled_without_home_directory(monkeypatch):
    def raise_key_error(user_id):
        raise KeyError(user_id)

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", raise_key_error)
    cache_entry = hashes.CacheEntry("hashes", "key")
    cache_entry.write_text("value")
    assert cache_entry.read_text() == "" and not list(Path().iterdir())


def test_sampled_digest_depends_on_every_tensor_and_header_but_not_on_path():
    def compute_digest(name, tensors, metadata=None):
        save_file(tensors, name, metadata)
        return hashes.compute_content_digest(Path(name), list(read_weights(Path(name)).tensors.values()))

    tensors = {"large": torch.randn(512, 512), "bias": torch.randn(4), "scalar": torch.tensor(1.0)}
    original = compute_digest("a.safetensors", tensors)
    assert compute_digest("copy.safetensors", tensors) == original
    assert compute_digest("header.safetensors", tensors, {"modelspec.prediction_type": "v"}) != original
    for name, tensor in tensors.items():
        assert compute_digest(f"{name}.safetensors", tensors | {name: tensor * 1.01}) != original
