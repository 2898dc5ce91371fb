"""Write a synthetic model in the format that each program loads fastest. This is not timed."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.case import NEGATIVE_PROMPT, PROMPT, SEED, Case
from benchmarks.shell import SDCLI
from dev import synth
from dev.large import write_random
from sdcli.checkpoints.files import read_weights
from sdcli.checkpoints.tensors import Shape
from sdcli.networks.controlnet.config import ControlNetConfig
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.specs.network_config import NetworkConfig

KLEIN = MMDiTConfig(3072, 128, 9216, 5, 20, 128, 128, 7680, rope_axes_dims=(32,) * 4, is_flux2=True)


def write_if_missing(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial_path := path.with_name(f"{path.name}.partial"))
        partial_path.rename(path)
    return path


def write_random_file(path: Path, shapes: Mapping[str, Shape], dtype: torch.dtype = torch.float16) -> Path:
    return write_if_missing(path, lambda partial_path: write_random(partial_path, shapes, dtype))


def get_upstream_shapes(config: NetworkConfig) -> dict[str, Shape]:
    empty = {name: torch.empty(shape, device="meta") for name, shape in config.iter_tensor_shapes()}
    return {name: tuple(tensor.shape) for name, tensor in synth.convert_to_upstream(config, empty).items()}


def write_feature_files(case: Case) -> None:
    unet, feature_path = synth.FULL_SIZE["sd1"][synth.UNET], case.get_path(f"-{case.feature}.safetensors")
    if case.feature == "upscale":
        write_random_file(feature_path, dict(EsrganConfig().iter_tensor_shapes()))
    elif case.feature == "controlnet":
        config = ControlNetConfig(**vars(unet) | {"up_blocks": ()}, hint_channels=(16, 16, 32, 32, 96, 96, 256, 320))
        output_names = {f"{name}.weight" for name in config.output_layer_names}
        empty = {
            name: torch.empty(shape + (1, 1) * (name in output_names), device="meta")
            for name, shape in config.iter_tensor_shapes()
        }
        write_random_file(
            feature_path,
            {
                name: tuple(tensor.shape)
                for name, tensor in synth.convert_to_original_layout({"control_model.": empty, synth.CLIP: {}}).items()
            },
        )
    elif case.feature == "lora":
        shapes = {}
        for name, ref in read_weights(case.get_path(".safetensors")).tensors.items():
            if ".transformer_blocks." in name and len(ref.shape) == 2:
                stem = "lora_unet_" + name.removeprefix(synth.UNET).removesuffix(".weight").replace(".", "_")
                shapes |= {f"{stem}.lora_down.weight": (32, ref.shape[1]), f"{stem}.lora_up.weight": (ref.shape[0], 32)}
        write_random_file(feature_path, shapes)
    Image.effect_mandelbrot((case.size, case.size), (-2, -1.3, 0.6, 1.3), 64).convert("RGB").save(
        case.get_path(f"-input{case.size}.png")
    )


def write_klein(case: Case) -> None:
    def write_quantized(flag: str, shapes: Mapping[str, Shape], target: Path) -> None:
        if not target.exists():
            unquantized_path = write_random_file(target.with_suffix(".safetensors"), shapes, torch.bfloat16)
            subprocess.run(
                [*SDCLI, "-M", "convert", flag, unquantized_path, "--type", "q8_0", "-o", target], check=True
            )
            unquantized_path.unlink()

    import transformers

    with torch.device("meta"):
        sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
        llm = transformers.Qwen3Model(transformers.Qwen3Config(**sizes))
    write_random_file(case.get_path("-vae.safetensors"), get_upstream_shapes(replace(synth.KL_VAE, latent_channels=32)))
    write_quantized("--diffusion-model", get_upstream_shapes(KLEIN), case.get_path("-dit.gguf"))
    write_quantized(
        "--llm",
        {f"model.{name}": tuple(parameter.shape) for name, parameter in llm.named_parameters()},
        case.get_path("-llm.gguf"),
    )


def prepare_checkpoint(case: Case) -> list[Path]:
    """Write the files that sdcli and sd-cli read, and return their paths."""
    if case.family in synth.FULL_SIZE:
        write_if_missing(
            case.get_path(".safetensors"), lambda path: synth.write_checkpoint(synth.FULL_SIZE[case.family], path)
        )
    elif case.family == "klein":
        write_klein(case)
    elif case.family != "esrgan":  # these models are too large to store twice, so diffusers shares the files
        prepare_diffusers(case)
    if case.feature:
        write_feature_files(case)
    return [
        path
        for path in map(Path, case.build_arguments())
        if path.exists() and path not in (Path(), Path(case.model_directory))
    ]


def prepare_diffusers(case: Case) -> Path:
    if case.family == "wan":
        from dev.wan import write_wan

        return write_if_missing(case.get_path(""), write_wan) / "diffusers"

    def write_pipeline(directory: Path) -> None:
        from dev import pipelines

        if case.family == "flux1":
            return pipelines.save_with_random_weights(pipelines.build_meta_flux1(), directory, torch.bfloat16)
        empty = pipelines.build_meta_pipeline(case.family)
        pipelines.save_configs(empty, directory)
        prepare_checkpoint(case)
        options = {"config": str(directory), "local_files_only": True, "dtype": torch.float16}
        type(empty).from_single_file(case.get_path(".safetensors"), **options).save_pretrained(directory)

    return write_if_missing(case.get_path("-diffusers"), write_pipeline)


class TracingWrapper(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.network, *inputs)


def export_to_openvino(directory: Path, pipeline: Any) -> None:
    """Trace `pipeline` on small inputs with dynamic shapes. The runner sets static shapes before it compiles."""
    import openvino as ov

    def save_network(name: str, call: Callable[..., Any], *example: torch.Tensor) -> None:
        network = getattr(pipeline, name).float()
        ov.save_model(
            ov.convert_model(TracingWrapper(network, call).eval(), example_input=example), directory / f"{name}.xml"
        )
        setattr(pipeline, name, None)

    def predict_noise(unet: Any, x: Any, timestep: Any, text: Any, pooled: Any = None, sizes: Any = None) -> Any:
        return unet(x, timestep, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes}).sample

    def encode_penultimate(clip: Any, token_ids: Any) -> Any:
        output = clip(token_ids, output_hidden_states=True)
        return output.hidden_states[-2], output[0]

    token_ids, latent, scale = (
        torch.ones(2, 77, dtype=torch.long),
        torch.ones(2, 4, 8, 8),
        pipeline.vae.config.scaling_factor,
    )
    if hasattr(pipeline, "text_encoder_2"):
        save_network("text_encoder", encode_penultimate, token_ids)
        save_network("text_encoder_2", encode_penultimate, token_ids)
        conditioning = [torch.ones(2, 77, 2048), torch.ones(2, 1280), torch.ones(2, 6)]
    else:
        save_network("text_encoder", lambda clip, token_ids: clip(token_ids)[0], token_ids)
        conditioning = [torch.ones(2, 77, 768)]
    save_network("vae", lambda vae, x: vae.decode(x / scale).sample, latent[:1])
    save_network("unet", predict_noise, latent, torch.ones(1), *conditioning)


@torch.no_grad()
def prepare_openvino(case: Case) -> Path:
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(prepare_diffusers(case), dtype=torch.float16)
    write_if_missing(case.get_path("-openvino"), lambda directory: export_to_openvino(directory, pipeline))
    # Precompute the tokens, schedule and noise, so that the runner does not import torch.
    pipeline.scheduler.set_timesteps(case.steps)
    tokenizers = [getattr(pipeline, name) for name in ("tokenizer", "tokenizer_2") if hasattr(pipeline, name)]
    np.savez(
        case.get_path("-openvino/inputs.npz"),
        ids=[tokenizer([PROMPT, NEGATIVE_PROMPT], padding="max_length").input_ids for tokenizer in tokenizers],
        sigmas=pipeline.scheduler.sigmas.numpy(),
        timesteps=pipeline.scheduler.timesteps.numpy(),
        noise=torch.randn(1, 4, case.size // 8, case.size // 8, generator=torch.Generator().manual_seed(SEED)).numpy(),
    )
    return case.get_path("-openvino")


def warm_page_cache(path: Path) -> None:
    """Read every file under `path`, so that each program starts with its files in the page cache."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass


MODEL_WRITERS = {"checkpoint": prepare_checkpoint, "diffusers": prepare_diffusers, "openvino": prepare_openvino}

if __name__ == "__main__":
    prepared_paths = MODEL_WRITERS[sys.argv[2]](Case.parse_command_line())
    for path in prepared_paths if isinstance(prepared_paths, list) else [prepared_paths]:
        warm_page_cache(path)
