"""The callbacks through which a client observes a request while it runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from sdcli.errors import InvalidRequestError
from sdcli.planning.planner import Plan
from sdcli.runtime.process_settings import freeze_imported_objects

OutputRecord = dict[str, Any]  # an item of "outputs" in --json


class GenerationEvents:
    """A client overrides the methods that it needs. They are called on the thread that runs the request."""

    def track_progress(self, step_count: int) -> AbstractContextManager[Callable[[], None]]:
        """Return a context for one sampler or upscaler run, which yields the function to call after each step."""
        return nullcontext(lambda: None)

    def guard_torch_import(self) -> AbstractContextManager[None]:
        """Return the context in which torch and the engine are imported."""
        return freeze_imported_objects()

    def on_dry_run_plan(self, plan: Plan) -> None:
        """Called with each plan of --dry-run, whether or not it fits."""

    def on_resume(self, skipped_paths: Sequence[Path]) -> None:
        """Called before generation with the outputs that --resume skips."""

    def on_image_saved(self, index: int, path: Path) -> None:
        """Called for each image file. `index` counts the request's files."""

    def on_video_saved(self, path: Path) -> None:
        """Called for each video file."""

    def on_output(self, output: OutputRecord) -> None:
        """Called as soon as all files of one seed have been written."""

    def write_image_bytes(self, data: bytes) -> None:
        """Receive the encoded image of `-o -`."""
        raise InvalidRequestError("-o -: this client does not accept image data; name a file")
