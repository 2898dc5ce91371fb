"""The samplers, by value of --sampling-method. Names that share a function differ in their default eta or scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from sdcli.sampling import multistep, single_step
from sdcli.sampling.context import Sampler, SamplerContext


def _make_deterministic(sampler: Sampler) -> Sampler:
    def sample_without_noise(x: Tensor, context: SamplerContext) -> Iterator[Tensor]:
        return sampler(x, replace(context, eta=0))

    return sample_without_noise


SAMPLERS: dict[str, Sampler] = {
    "euler": _make_deterministic(single_step.sample_euler),
    "euler_a": single_step.sample_euler,
    "ddim_trailing": single_step.sample_euler,
    "euler_cfg_pp": _make_deterministic(single_step.sample_euler_cfg_pp),
    "euler_a_cfg_pp": single_step.sample_euler_cfg_pp,
    "heun": single_step.sample_heun,
    "dpm2": single_step.sample_dpm_2,
    "dpm++2s_a": single_step.sample_dpmpp_2s_ancestral,
    "res_2s": single_step.sample_res_2s,
    "lcm": single_step.sample_lcm,
    "tcd": single_step.sample_tcd,
    "dpm++2m": _make_deterministic(multistep.sample_dpmpp_2m),
    "dpm++2m_sde": multistep.sample_dpmpp_2m,
    "dpm++2m_sde_bt": partial(multistep.sample_dpmpp_2m, use_brownian_noise=True),
    "dpm++2mv2": multistep.sample_dpmpp_2m_v2,
    "res_multistep": multistep.sample_res_multistep,
    "euler_ge": multistep.sample_gradient_estimation,
    "ipndm": multistep.sample_ipndm,
    "ipndm_v": partial(multistep.sample_ipndm, variable_step=True),
    "lms": multistep.sample_lms,
    "er_sde": multistep.sample_er_sde,
}
# These divide by the size of an earlier step, so their schedules must not repeat a sigma.
DISTINCT_SIGMA_SAMPLERS = ("dpm++2m", "dpm++2m_sde", "dpm++2m_sde_bt", "dpm++2mv2", "res_multistep", "ipndm_v", "lms")
