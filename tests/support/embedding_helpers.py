from contextlib import contextmanager

import pytest
import torch
from conftest import GPU

import fp8_compile

# The reference; the kernels in the interpreter, with and without an e4m3 type; a real GPU.
EVERYWHERE = pytest.mark.parametrize("where", ["cpu", "sm90", "sm80", GPU])
REFERENCE_AND_KERNEL = pytest.mark.parametrize("where", ["cpu", "sm90", GPU])
KERNELS = pytest.mark.parametrize("where", ["sm90", GPU])

ROW_TYPES = ("int8", "int4", "int2", "fp8_rowwise", "fp8", "fp16", "fp32")


def eager_simulator():
    pytest.importorskip("triton")
    import eager_simulator

    return eager_simulator


@contextmanager
def running_on(where):
    """Yields the device for tensors."""
    if where in ("cpu", "cuda"):
        yield where
    else:
        with eager_simulator().interpret(where):
            yield "cpu"


def tbe(tables, device="cpu", **options):
    """A module of random tables, each given as (rows, dim, type). Any device gets the same ones."""
    specs = [(f"t{index}", *table, "device") for index, table in enumerate(tables)]
    options = {"output_dtype": torch.float32, **options}
    module = fp8_compile.TableBatchedEmbedding(specs, device="cpu", **options)
    if not module.weight_initialized:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            module.fill_random_weights()
    return module.to(device)


def random_bags(lengths, rows, dtype=torch.int32):
    """Indices, some of them pruned, and offsets."""
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(dtype)
    return torch.randint(-1, rows, (sum(lengths),), dtype=dtype), offsets


def call(module, where, *inputs):
    with running_on(where) as device:
        return module.to(device)(*(x.to(device) for x in inputs)).cpu()
