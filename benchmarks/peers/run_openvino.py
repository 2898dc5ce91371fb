import time

import numpy as np
import openvino as ov
from PIL import Image

from benchmarks.case import CFG_SCALE, Case, print_timings

case = Case.parse_command_line()
core, precomputed = ov.Core(), np.load(case.get_path("-openvino/inputs.npz"))
seconds = {"encode": 0.0, "sample": 0.0, "decode": 0.0}
compiled_networks = {}


def run_network(stage: str, name: str, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Run the network `name` and add its time to `stage`. Only one network, with static shapes, is loaded at a time."""
    if name not in compiled_networks:
        compiled_networks.clear()
        model = core.read_model(case.get_path(f"-openvino/{name}.xml"))
        model.reshape({index: list(value.shape) for index, value in enumerate(inputs)})
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": case.dtype}
        compiled_networks[name] = core.compile_model(model, "CPU", hints)
    start_time = time.perf_counter()
    outputs = compiled_networks[name](inputs).to_tuple()
    seconds[stage] += time.perf_counter() - start_time
    return outputs


conditioning = run_network("encode", "text_encoder", precomputed["ids"][0])[:1]
if case.family == "sdxl":
    text, pooled = run_network("encode", "text_encoder_2", precomputed["ids"][1])
    sizes = np.array([[case.size, case.size, 0, 0, case.size, case.size]] * 2, np.float32)
    conditioning = np.concatenate([conditioning[0], text], axis=-1), pooled, sizes
sigmas = precomputed["sigmas"]
x = precomputed["noise"] * sigmas[0]
for timestep, sigma, sigma_next in zip(precomputed["timesteps"], sigmas, sigmas[1:], strict=False):
    [(positive, negative)] = run_network(
        "sample", "unet", np.repeat(x / np.hypot(sigma, 1), 2, 0), timestep[None], *conditioning
    )
    x = x + (sigma_next - sigma) * (negative + CFG_SCALE * (positive - negative))
[[pixels]] = run_network("decode", "vae", x)
Image.fromarray((np.clip(pixels.transpose(1, 2, 0) / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8)).save(
    case.output_path
)
print_timings(**seconds)
