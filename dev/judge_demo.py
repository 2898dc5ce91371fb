"""Evaluate the demo model: `python -m dev.judge_demo`. Runs a command per prompt and classifies its image."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from dev import shapes

MIN_ACCURACY = 0.9


def make_test_cases(count: int) -> list[tuple[shapes.Scene, list[str]]]:
    """Return `count` seeded scenes, each with the sdcli arguments that generate it."""
    scenes = [shapes.sample_scene(random.Random(f"trial {seed}")) for seed in range(count)]
    return [(scene, ["-m", "demo", "-p", scene.prompt, "-s", str(seed)]) for seed, scene in enumerate(scenes)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    count = parser.parse_args().count
    correct_count, durations = 0, []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "image.png")
        for scene, arguments in make_test_cases(count):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "sdcli", *arguments, "-o", path], check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
            with Image.open(path) as image:
                predicted_scene = shapes.classify_image(image)
            correct_count += predicted_scene == scene
            if predicted_scene != scene:
                description = predicted_scene.prompt if predicted_scene else "no recognizable shape"
                print(f"expected {scene.prompt}, got {description}")
    print(
        f"{correct_count}/{count} correct; median {statistics.median(durations):.1f} s, maximum {max(durations):.1f} s"
    )
    return int(correct_count < MIN_ACCURACY * count)


if __name__ == "__main__":
    sys.exit(main())
