import subprocess
import sys
import tempfile

import pytest


@pytest.mark.full_size
def test_images_match_sd_cli(shared):
    with tempfile.TemporaryDirectory() as cache:
        command = ["--command", f"{sys.executable} -m sdcli", "--only", "^sd", "--cache", cache]
        assert subprocess.run([sys.executable, shared / "tools/check_goldens.py", *command]).returncode == 0
