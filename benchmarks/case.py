"""The workload that every benchmarked program runs."""

import json
import sys
from pathlib import Path
from typing import NamedTuple, Self

PROMPT, NEGATIVE_PROMPT, CFG_SCALE, SEED = "a lighthouse on a cliff at dusk, oil painting", "blurry", 7, 42
FRAME_COUNT = 9


class Case(NamedTuple):
    family: str
    size: int
    steps: int
    model_directory: str = ""  # contains the synthetic models
    device: str = "cpu"
    dtype: str = "f32"
    output_path: str = ""
    feature: str = ""

    @classmethod
    def parse_command_line(cls) -> Self:
        return cls(*json.loads(sys.argv[1]))

    def get_path(self, suffix: str) -> Path:
        return Path(self.model_directory, self.family + suffix)

    @property
    def is_guided(self) -> bool:
        return self.family not in ("flux1", "klein")

    def build_arguments(self) -> list[str]:
        """Return the arguments for sdcli and sd-cli. All programs use Euler and torch's RNG, so their images match."""
        input_path, feature_path = (
            self.get_path(f"-input{self.size}.png"),
            self.get_path(f"-{self.feature}.safetensors"),
        )
        if self.feature == "upscale":
            return list(
                map(str, ("-M", "upscale", "--upscale-model", feature_path, "-i", input_path, "-o", self.output_path))
            )
        feature = {
            "img2img": ("-i", input_path, "--strength", 0.5),
            "controlnet": ("--control-net", feature_path, "--control-image", input_path),
            "lora": ("--lora-model-dir", self.model_directory, "-p", f"{PROMPT}<lora:{feature_path.stem}:0.5>"),
        }.get(self.feature, ())
        guidance = ("-n", NEGATIVE_PROMPT, "--cfg-scale", CFG_SCALE) if self.is_guided else ("--cfg-scale", 1)
        sampling = ("--steps", self.steps, "--sampling-method", "euler", "--rng", "cpu", "-s", SEED, *guidance)
        image = ("-o", self.output_path, "-W", self.size, "-H", self.size, "-p", PROMPT)
        return list(map(str, (*self._build_model_arguments(), *image, *sampling, *feature)))

    def _build_model_arguments(self) -> tuple[object, ...]:
        schedule = "--sigmas", ",".join(map(str, self.sigmas))
        if self.family == "klein":
            files = ("--diffusion-model", self.get_path("-dit.gguf"), "--llm", self.get_path("-llm.gguf"))
            return *files, "--vae", self.get_path("-vae.safetensors"), *schedule
        if self.family == "wan":
            stems = {"--diffusion-model": "wan2.1_t2v_1.3B", "--t5xxl": "umt5_xxl", "--vae": "wan_2.1_vae"}
            file_arguments = (
                argument for flag, name in stems.items() for argument in (flag, self.get_path(f"/{name}.safetensors"))
            )
            return "-M", "vid_gen", *file_arguments, "--video-frames", FRAME_COUNT, *schedule
        return "-m", self.get_path("-diffusers" if self.family == "flux1" else ".safetensors")

    @property
    def sigmas(self) -> list[float]:
        """A common schedule, for the families whose default schedule differs between programs."""
        return [1 - step / self.steps for step in range(self.steps + 1)]


def print_timings(**seconds: float) -> None:
    print(json.dumps({"seconds": seconds}))
