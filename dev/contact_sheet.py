"""Render and check the demo model with every applicable sampler and scheduler: `python -m dev.contact_sheet`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from dev import shapes
from sdcli.options.sampling import FLOW_SCHEDULERS, SAMPLERS, SCHEDULERS

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "sampling.png"
SCENE = shapes.Scene("red", "circle", "blue")  # one prompt and seed, so that the images can be compared
COLUMN_COUNT, CELL_SIZE, THUMBNAIL_SIZE, LABEL_HEIGHT = 7, 106, 100, 16
# CFG++ and LCM samplers apply much stronger guidance at a given --cfg-scale.
CFG_SCALES = {"euler_cfg_pp": 1.5, "euler_a_cfg_pp": 1.5, "lcm": 1.5}


def list_jobs_by_section() -> dict[str, dict[str, dict[str, object]]]:
    """Return the flags of each image, by section heading and then by label."""
    samplers: dict[str, dict[str, object]] = {name: {"sampling-method": name} for name in SAMPLERS}
    for name, scale in CFG_SCALES.items():
        samplers[name]["cfg-scale"] = scale
    schedulers = [name for name in SCHEDULERS if name not in ("normal", *FLOW_SCHEDULERS)]
    return {
        "--sampling-method": samplers,
        "--scheduler, with euler": {name: {"sampling-method": "euler", "scheduler": name} for name in schedulers},
    }


def render_jobs(jobs: list[dict[str, object]]) -> list[Image.Image]:
    with tempfile.TemporaryDirectory() as directory:
        job_file = Path(directory, "jobs.jsonl")
        job_file.write_text("\n".join(map(json.dumps, jobs)))
        command = [sys.executable, "-m", "sdcli", "-m", "demo", "--jobs", str(job_file), "-o", f"{directory}/%03d.png"]
        subprocess.run([*command, "--log-level", "warn"], check=True, stdout=subprocess.DEVNULL)
        return [Image.open(path).convert("RGB") for path in sorted(Path(directory).glob("*.png"))]


def main() -> int:
    jobs_by_section = list_jobs_by_section()
    jobs = [flags for section in jobs_by_section.values() for flags in section.values()]
    images = render_jobs([{**flags, "prompt": SCENE.prompt} for flags in jobs])
    failed_jobs = [job for job, image in zip(jobs, images, strict=True) if shapes.classify_image(image) != SCENE]

    sheet = Image.new(
        "RGB", (COLUMN_COUNT * CELL_SIZE + CELL_SIZE - THUMBNAIL_SIZE, len(jobs) * CELL_SIZE), "gainsboro"
    )
    canvas, remaining_images, top = ImageDraw.Draw(sheet), iter(images), 0
    for heading, section in jobs_by_section.items():
        canvas.text((CELL_SIZE - THUMBNAIL_SIZE, top + 5), heading, "black", font_size=13)
        for index, name in enumerate(section):
            row, column = divmod(index, COLUMN_COUNT)
            x, y = CELL_SIZE - THUMBNAIL_SIZE + column * CELL_SIZE, top + 24 + row * (CELL_SIZE + LABEL_HEIGHT)
            sheet.paste(
                next(remaining_images).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.LANCZOS), (x, y)
            )
            canvas.text((x, y + THUMBNAIL_SIZE + 2), name, "black", font_size=11)
        top = y + CELL_SIZE + LABEL_HEIGHT
    sheet.crop((0, 0, sheet.width, top)).quantize(128, Image.Quantize.FASTOCTREE).save(OUTPUT_PATH, optimize=True)
    print(f"{len(jobs) - len(failed_jobs)}/{len(jobs)} correct", *failed_jobs, sep="\n")
    return int(bool(failed_jobs))


if __name__ == "__main__":
    sys.exit(main())
