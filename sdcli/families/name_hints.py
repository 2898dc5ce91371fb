"""The names of a model, for variants that tensor shapes cannot distinguish."""

import json
import os
from dataclasses import replace
from pathlib import Path

from sdcli.checkpoints.directories import NETWORK_DIRECTORIES, STANDARD_NAME
from sdcli.specs.model_part import ModelPart

TITLE_KEYS = ("modelspec.title", "modelspec.architecture", "general.name")


def get_name_hints(part: ModelPart) -> str:
    """Return a lowercase JSON list of the file name, the header titles and the pipeline class of `part`."""
    source = part.source
    path = Path(os.path.abspath(source.path))
    while path.name in NETWORK_DIRECTORIES or STANDARD_NAME.match(path.name):
        path = path.parent
    titles = (source.metadata.get(key, "") for key in TITLE_KEYS)
    pipeline_settings = source.settings.get("pipeline", {})
    class_name = pipeline_settings.get("_class_name", "")
    distilled_label = "distilled" if pipeline_settings.get("is_distilled") else ""
    return json.dumps([replace(source, path=path).name, *titles, class_name, distilled_label]).lower()
