"""Train a Hugging Face Llama with FSDP2, with FP8 matmuls and weights that are gathered in FP8.

torchrun --nproc-per-node 2 examples/train_fsdp.py [--recipe tensorwise] [--steps N] [--folder DIR]
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train_llama import SIZES, make_batches, make_model, read_text

import fp8_compile

GATHERED_IN_FP8 = ("tensorwise", "blockwise")


def parallelize(model: Any, mesh: DeviceMesh, recipe: str) -> None:
    options = {"recipe": recipe}
    if recipe in GATHERED_IN_FP8:
        fp8_compile.enable_fp8_all_gather_(model, options)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fp8_compile.enable(model, options)
    for block in model.model.layers:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def job_state(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def train(mesh: DeviceMesh, recipe: str, steps: int, folder: Path | None) -> None:
    device, rank = mesh.device_type, mesh.get_local_rank()
    size, text, start = SIZES[device], read_text(), 0
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(size)
    parallelize(model, mesh, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=size.learning_rate, fused=True)
    if folder and (folder / ".metadata").exists():
        state = job_state(model, optimizer, 0)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        start = state["step"]

    with fp8_compile.capture() as report:
        for step in range(start, start + steps):
            torch.manual_seed(step * mesh.size() + rank)
            batch = make_batches(text, size, 1)[0].to(device)
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == start + steps - 1:
                total = loss.detach().clone()
                dist.all_reduce(total)
                if rank == 0:
                    print(f"step {step:4}  loss {total.item() / mesh.size():.3f}")
    if folder:
        dcp.save(job_state(model, optimizer, start + steps), checkpoint_id=folder)
    if rank == 0:
        print(f"\n{report}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", choices=(*GATHERED_IN_FP8, "rowwise"), default="tensorwise")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--folder", type=Path, help="resume from a checkpoint here, and save one")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 " + __file__)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(init_device_mesh(device, (dist.get_world_size(),)), args.recipe, args.steps, args.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
