from dataclasses import replace

import pytest

from tests.families.hunyuan_image import files


@pytest.fixture(scope="session")
def weights():
    """Random weights, including the distilled model's guidance and target timestep embedders."""
    return files.build_upstream_tensors(
        replace(files.MOE, has_guidance=True, has_target_timestep=True), files.VAE, files.VISION
    )


@pytest.fixture(scope="session")
def undistilled_weights(weights):
    return {name: tensor for name, tensor in weights.items() if not name.startswith(("guidance_emb", "timestep_r_emb"))}


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory, weights, undistilled_weights):
    root = tmp_path_factory.mktemp("hunyuan")
    return {
        "base": files.write_model(
            root / "base", undistilled_weights, {"sequence_template": "pretrain", "use_system_prompt": "None"}
        ),
        "instruct": files.write_model(root / "instruct", undistilled_weights, files.INSTRUCT),
        "distil": files.write_model(root / "distil", weights, files.INSTRUCT),
    }
