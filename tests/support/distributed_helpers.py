import functools
import gc
import weakref
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from helpers import sqnr
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from fp8_compile.config.selection import bare

MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
WIDTH = 64
BLOCK_LINEARS = [f"layers.{block}.{name}" for block in range(2) for name in ("up", "down")]


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=2 * WIDTH):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


class Net(nn.Module):
    """The same weights on every rank and at every call."""

    def __init__(self, width=WIDTH, hidden=2 * WIDTH, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.output = nn.Linear(width, 24)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.output(x).tanh()


def options(recipe="rowwise", **more):
    return {"recipe": recipe, "force": True, **more}


def checkpoint_blocks(model, checkpointing):
    for index, layer in enumerate(model.layers):
        if checkpointing == "selective":
            contexts = functools.partial(create_selective_checkpoint_contexts, _save_matmuls)
            model.layers[index] = checkpoint_wrapper(layer, context_fn=contexts)
        elif checkpointing == "full":
            model.layers[index] = checkpoint_wrapper(layer)
    return model


def compile_blocks(model, recipe="rowwise", checkpointing=None):
    for index, layer in enumerate(checkpoint_blocks(model, checkpointing).layers):
        model.layers[index] = torch.compile(
            layer, backend="fp8", options=options(recipe), fullgraph=True
        )
    return model


def _save_matmuls(context, op, *args, **kwargs):
    is_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE


def shard(model, mesh, **settings):
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, **settings)
    return fully_shard(model, mesh=mesh, **settings)


def batch(rank, device, width=WIDTH):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(2, 16, width, generator=generator).to(device)


def own_batch(mesh, width=WIDTH):
    return batch(mesh.get_local_rank(), mesh.device_type, width)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, x, loss=lambda output: output.float().square().sum()):
    """The output and the whole of each gradient, by name."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    output = model(x)
    loss(output).backward()
    found = {"output": output.detach(), "input": x.grad}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            found[bare(name).removeprefix("module.")] = whole(parameter.grad).clone()
    return found


def data_parallel_step(model, mesh, dtype=torch.float32, width=WIDTH):
    """What `step` should give on this rank, worked out in one process."""
    model.to(mesh.device_type, dtype)
    batches = (batch(rank, mesh.device_type, width).to(dtype) for rank in range(mesh.size()))
    steps = [step(model, x) for x in batches]
    means = {name: sum(found[name].float() for found in steps) / len(steps) for name in steps[0]}
    return means | {name: steps[mesh.get_local_rank()][name] for name in ("output", "input")}


@functools.cache
def expected_of_net(mesh, recipe, dtype):
    expected = data_parallel_step(compile_blocks(Net(), recipe), mesh, dtype)
    torch.compiler.reset()
    return expected


def assert_agree(expected, found, decibels):
    assert found.keys() == expected.keys()
    agreement = {name: sqnr(expected[name], found[name]) for name in expected}
    assert all(db > decibels for db in agreement.values()), agreement


def assert_same(expected, found):
    """Equal to rounding. On a GPU two graphs may be fused differently, which moves last bits."""
    assert_agree(expected, found, 28 if found["output"].is_cuda else 100)


def largest_saved(model, x):
    """The most elements that one tensor holds between forward and backward."""
    saved = []

    def note(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x.detach().requires_grad_())
    largest = max(x.untyped_storage().nbytes() // x.element_size() for x in saved)
    output.sum().backward()
    return largest


class _Storages(TorchDispatchMode):
    """Follows the bytes of the storages that ops return, through FSDP's resizing too."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        plain = (x for x in tree_leaves(result) if type(x) is torch.Tensor and x.is_cpu)
        self.storages.update(x.untyped_storage() for x in plain)
        self.peak = max(self.peak, self.now())
        return result

    def now(self):
        return sum(storage.nbytes() for storage in self.storages)


class _Allocator:
    def __init__(self):
        torch.cuda.reset_peak_memory_stats()
        self.start = torch.cuda.memory_allocated()

    def now(self):
        return torch.cuda.memory_allocated() - self.start

    @property
    def peak(self):
        return torch.cuda.max_memory_allocated() - self.start


@contextmanager
def memory(device):
    """`now()` and `peak`, in bytes."""
    if device == "cuda":
        gc.collect()
        yield _Allocator()
    else:
        with _Storages() as storages:
            yield storages
