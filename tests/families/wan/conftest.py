import json
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.families.wan.common import VIDEO_ARGUMENTS, load_frames


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """A function from a name to a small diffusers pipeline and its saved directory. Tests must not modify them."""

    @cache
    def save_pipeline(name):
        from tests.families.wan.oracles import PIPELINES

        torch.manual_seed(0)
        pipeline, directory = PIPELINES[name](), tmp_path_factory.mktemp("wan") / name
        pipeline.set_progress_bar_config(disable=True)
        for key, part in pipeline.components.items():
            if part is not None and key not in ("tokenizer", "image_processor"):
                part.save_pretrained(directory / key)
        (directory / "model_index.json").write_text(json.dumps({"boundary_ratio": pipeline.config.boundary_ratio}))
        return pipeline, directory

    return save_pipeline


@pytest.fixture
def video(sdcli):
    """A function that renders into a new directory and returns the frames as an array of pixel values."""

    def render_video(*arguments, **options):
        directory = Path(f"video{len(list(Path().iterdir()))}")
        render_video.outcome = sdcli.expect_success(
            *VIDEO_ARGUMENTS, *arguments, "-o", directory / "%03d.png", "--json", **options
        )
        return load_frames(directory)

    return render_video
