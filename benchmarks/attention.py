"""Attention alone, quantizing included: torch's bf16 kernels, SageAttention and ours.

python -m benchmarks.attention [--tokens ...] [--heads N] [--width N] [--json FILE]
"""

import argparse
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8_compile  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import command, contenders, measure

KERNELS = {"bf16 cuDNN": SDPBackend.CUDNN_ATTENTION, "bf16 flash": SDPBackend.FLASH_ATTENTION}


def attend(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)


def with_kernel(kernel: SDPBackend, *args: Any) -> Tensor:
    with sdpa_kernel(kernel):
        return attend(*args)


@torch.no_grad()
def compare(shape: tuple[int, ...], is_causal: bool, profile: bool) -> dict[str, Any]:
    """`shape` is (tokens, heads, width), as a projection lays it out. Values have a mean of 0.5."""
    torch.compiler.reset()
    query, key, value = torch.randn(3, 1, *shape, device="cuda").bfloat16().transpose(2, 3)
    given = query, key, value + 0.5, is_causal
    peers = {name: partial(with_kernel, kernel, *given) for name, kernel in KERNELS.items()}
    steps: dict[str, Any] = {name: x for name, x in peers.items() if command.peer_runs(name, x)}
    baselines = list(steps)
    if contenders.sage_runs():
        steps[contenders.SAGE] = partial(contenders.sage_attention, *given)
    options: Any = {"attention": True, "force": True}
    steps["fp8"] = partial(torch.compile(attend, backend="fp8", options=options), *given)
    exact = attend(*(x[:, :1].float() for x in given[:3]), is_causal=is_causal)  # type: ignore[misc]
    decibels = measure.sqnr(exact, steps["fp8"]()[:, :1])
    ms = measure.interleaved_ms(steps, rounds=3, calls=3)
    if profile:
        print(measure.kernel_profile(steps["fp8"], calls=1))
    speedup = min(ms[name] for name in baselines) / ms["fp8"]
    times = "".join(f"  {name} {time:.2f} ms" for name, time in ms.items())
    kind = "causal" if is_causal else "full"
    print(f"{shape[0]:6} tokens, {kind:6}{times}  {speedup:.2f}x  {decibels:.1f} dB", flush=True)
    return {"shape": shape, "is_causal": is_causal, **ms, "speedup": speedup, "db": decibels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=command.positive, default=[4608, 32768])
    parser.add_argument("--heads", type=command.positive, default=24)
    parser.add_argument("--width", type=int, choices=(64, 128), default=128)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser, peer=None)
    results = [
        compare((tokens, args.heads, args.width), is_causal, args.profile)
        for tokens in args.tokens
        for is_causal in (False, True)
    ]
    command.write_json(args, results)


if __name__ == "__main__":
    main()
