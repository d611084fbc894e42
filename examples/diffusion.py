"""Denoise an image's latents with a Flux transformer, in bf16 and in FP8 with FP8 attention.

python examples/diffusion.py [--model black-forest-labs/FLUX.1-schnell] [--side 64] [--steps 4]

Without --model it builds a small transformer with random weights, which a CPU can run.
"""

import argparse
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel

import fp8_compile

TEXT_TOKENS = 32


def make_model(name: str | None) -> Any:
    flux: Any = FluxTransformer2DModel
    if name:
        return flux.from_pretrained(name, subfolder="transformer", torch_dtype=torch.bfloat16)
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    return flux(num_layers=1, num_single_layers=2, **sizes).bfloat16()


@torch.no_grad()
def denoise(model: Any, side: int, steps: int) -> torch.Tensor:
    """A pipeline's loop, with noise in place of an encoded prompt."""
    torch.manual_seed(1)
    config, device = model.config, model.device
    scheduler: Any = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(steps, device)
    with device:
        latents = torch.randn(1, side * side, config.in_channels).bfloat16()
        given = {
            "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, config.joint_attention_dim),
            "pooled_projections": torch.randn(1, config.pooled_projection_dim),
            "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))),
            "txt_ids": torch.zeros(TEXT_TOKENS, 3),
            **({"guidance": torch.ones(1)} if config.guidance_embeds else {}),
        }
    given = {name: x.bfloat16() for name, x in given.items()}
    for time in scheduler.timesteps:
        velocity = model(latents, timestep=time[None] / 1000, **given).sample
        latents = scheduler.step(velocity, time, latents).prev_sample
    return latents.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="the folder or hub name of a Flux pipeline")
    parser.add_argument("--side", type=int, default=16, help="in tokens: 64 is 1024 pixels")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = make_model(args.model).to("cuda" if torch.cuda.is_available() else "cpu").eval()
    expected = denoise(model, args.side, args.steps)

    fp8_compile.quantize_(model)
    fp8_compile.enable(model, {"attention": True})
    with fp8_compile.capture() as report:
        latents = denoise(model, args.side, args.steps)
    print(report)
    decibels = 20 * torch.log10(expected.norm() / (expected - latents).norm())
    print(f"The latents agree with bf16's to {decibels:.1f} dB.")


if __name__ == "__main__":
    main()
