"""`quantize_` on embedding tables, and what a model can still do with its tables packed."""

import copy
import io
import math
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, explain, reasons
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from fp8_compile import pack_rows, quantize_, unpack_rows
from fp8_compile.config import row_formats
from fp8_compile.embeddings import stored_tables
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding import row_reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

INDICES = torch.tensor([3, 19, 0, 3, 7, 7, 18])
OFFSETS = torch.tensor([0, 0, 3, 4, 7])


def packed(model, format="int8", **options):
    model = copy.deepcopy(model)
    quantize_(model, {"recipe": None, "embedding": format, **options})
    return model


def as_floats(module):
    module = copy.deepcopy(module)
    module.weight = nn.Parameter(module.weight.dequantize(), requires_grad=False)
    return module


def formats(model):
    return {name: p.format for name, p in model.named_parameters() if isinstance(p, PackedTable)}


def tables(**parts):
    return Model(None, **{"a": nn.Embedding(20, 12), "b": nn.EmbeddingBag(20, 12), **parts})


def traced(model, **options):
    """The compiled model, and a list that fills with the names of its graphs' `fp8` nodes."""
    found = []

    def note(module, _):
        names = (str(node.target).split(".") for node in module.graph.nodes)
        found.extend(name[1] for name in names if name[0] == "fp8")
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=note)
    return torch.compile(model, backend=backend, fullgraph=True, **options), found


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each decoding on the CPU."""
    counts, decode = [], row_reference.decode

    def count(rows, *args):
        counts.append(rows.size(0))
        return decode(rows, *args)

    monkeypatch.setattr(row_reference, "decode", count)
    return counts


@pytest.mark.parametrize("format", row_formats.FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_look_up_gives_the_packed_values(device, format, dtype):
    original = nn.Embedding(20, 12, padding_idx=0).to(device, dtype)
    weight = (model := packed(original, format)).weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((20, 12), dtype, False)
    assert torch.equal(weight.packed, pack_rows(original.weight, format))
    values = unpack_rows(weight.packed, format, dtype=dtype)
    assert type(weight.dequantize()) is torch.Tensor and torch.equal(weight.dequantize(), values)
    for indices in (INDICES, INDICES[:6].view(2, 3).int(), INDICES[1], INDICES[:0]):
        assert torch.equal(model(indices.to(device)), F.embedding(indices.to(device), values))


@pytest.mark.parametrize("mode", lookup_ops.MODES)
@pytest.mark.parametrize("options", [{}, {"padding_idx": -13}, {"include_last_offset": True}])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_bag_pools_only_the_rows_that_it_reads(device, decoded, mode, options, context):
    model = packed(nn.EmbeddingBag(20, 12, mode=mode, **options), "int4").to(device)
    exact = as_floats(model)
    calls = [(INDICES, OFFSETS), (INDICES.int(), OFFSETS), (INDICES[:6].view(2, 3),)]
    calls += [(INDICES[:0], OFFSETS[:2])] + [(INDICES, OFFSETS, torch.randn(7))] * (mode == "sum")
    decoded.clear()
    with context():
        for call in ([x.to(device) for x in call] for call in calls):
            torch.testing.assert_close(model(*call), exact(*call))
    assert max(decoded, default=0) <= len(INDICES)


def test_jagged_indices_are_looked_up():
    model = packed(tables())
    jagged = torch.nested.nested_tensor_from_jagged(INDICES, OFFSETS[1:])
    assert torch.equal(model.a(jagged).values(), model.a(INDICES))
    torch.testing.assert_close(model.b(jagged), as_floats(model.b)(jagged))


@pytest.mark.parametrize(
    "call",
    [
        lambda w: F.embedding(torch.tensor([20]), w),
        lambda w: F.embedding(torch.tensor([-1]), w),
        lambda w: F.embedding(INDICES.float(), w),
        lambda w: w[torch.tensor([-21])],
        lambda w: F.embedding_bag(INDICES + 1, w, OFFSETS),
        lambda w: F.embedding_bag(INDICES.float(), w, OFFSETS),
        lambda w: F.embedding_bag(INDICES, w, OFFSETS + 1),
        lambda w: F.embedding_bag(INDICES, w, OFFSETS[:0], include_last_offset=True),
        lambda w: F.embedding_bag(INDICES, w, OFFSETS, padding_idx=20),
        lambda w: F.embedding_bag(INDICES, w, OFFSETS, mode="sum", per_sample_weights=INDICES),
        lambda w: torch.embedding_bag(w, INDICES, OFFSETS, False, 0, False, torch.ones(6)),
        lambda w: torch.embedding_bag(w, INDICES, OFFSETS, False, 1, False, torch.ones(7)),
    ],
)
def test_bad_arguments_fail_as_with_a_float_table(call):
    weight = packed(nn.Embedding(20, 12)).weight
    with pytest.raises((RuntimeError, IndexError, AssertionError)) as expected:
        call(weight.dequantize())
    with pytest.raises(expected.type):
        call(weight)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("options", [{"padding_idx": 7}, {"include_last_offset": True}])
def test_per_sample_weights_get_their_gradient(device, decoded, compiled, options):
    model = packed(nn.EmbeddingBag(20, 12, mode="sum", **options)).to(device)
    exact, weights = as_floats(model), torch.randn(7, device=device, requires_grad=True)
    decoded.clear()
    gradients = [
        torch.autograd.grad(
            run(INDICES.to(device), OFFSETS.to(device), weights).sin().sum(), weights
        )
        for run in (traced(model)[0] if compiled else model, exact)
    ]
    torch.testing.assert_close(*gradients)
    assert max(decoded, default=0) <= len(INDICES)


@pytest.mark.parametrize("mode", lookup_ops.MODES)
def test_a_table_that_is_unfrozen_gets_the_right_gradient(mode):
    model = packed(nn.EmbeddingBag(20, 12, mode=mode))
    pair = model.requires_grad_(), as_floats(model).requires_grad_()
    gradients = [torch.autograd.grad(x(INDICES, OFFSETS).sin().sum(), x.weight) for x in pair]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_trace_has_the_graph_ops_and_no_float_table(device, context):
    model = packed(tables(), {"a": "fp8", "b": "int2"}).to(device)
    model.function = lambda m, indices, offsets: (m.a(indices), m.b(indices, offsets))
    fast, found = traced(model, dynamic=True)
    with context():
        for call in ((INDICES, OFFSETS), (INDICES[:5], OFFSETS[:3])):
            call = [x.to(device) for x in call]
            torch.testing.assert_close(fast(*call), model(*call))
    assert found == ["embedding", "embedding_bags"]


def test_a_trace_follows_a_new_format_and_reads_slices():
    def function(m, indices):
        return m.a(indices) + m.a.weight[: indices.size(0)] + m.a.weight[5]

    for format in ("int8", "fp8"):
        model = packed(Model(function, a=nn.Embedding(20, 12)), format)
        torch.testing.assert_close(traced(model, dynamic=True)[0](INDICES), model(INDICES))


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w[3],
        lambda w: w[2:9:3, 1:5],
        lambda w: w[20:],
        lambda w: w.T @ torch.ones(20),
        lambda w: w.flatten()[17:40],
        lambda w: w[INDICES],
        lambda w: w.double(),
        lambda w: F.embedding(INDICES[2:], w[1:]),
        lambda w: F.embedding_bag(OFFSETS[None], w.T),
    ],
)
def test_any_other_op_sees_the_values(read):
    weight = packed(nn.Embedding(20, 12), "int4").weight
    assert torch.equal(read(weight), read(weight.dequantize()))


@pytest.mark.parametrize("compiled", [False, True])
def test_indexing_decodes_only_its_rows(decoded, compiled):
    def forward(m, ids):
        weight = m.a.weight
        return weight[ids], weight[-ids[:6].view(2, 3)], weight.index_select(0, ids)

    model = packed(Model(forward, a=nn.Embedding(20, 12)))
    got = (traced(model)[0] if compiled else model)(INDICES)
    assert max(decoded) <= len(INDICES)
    model.a = as_floats(model.a)
    torch.testing.assert_close(got, model(INDICES), atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 7}])
@pytest.mark.parametrize("mode", lookup_ops.MODES)
def test_odd_offsets_on_the_cpu(mode, options):
    model = packed(nn.EmbeddingBag(20, 12, mode=mode, include_last_offset=True, **options))
    assert model(INDICES, OFFSETS[:1]).shape == (0, 12)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        model(INDICES, torch.tensor([0, 5, 2, 7]))
    if mode == "sum":
        short = INDICES, OFFSETS[:-1]
        torch.testing.assert_close(model(*short), as_floats(model)(*short))


def test_a_slice_decodes_only_its_rows(decoded):
    packed(nn.Embedding(20, 12)).weight[4:7].sum()
    assert decoded == [3]


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w[0].zero_(),
        lambda w: w.__setitem__(INDICES, 0),
        lambda w: w[:2].copy_(torch.ones(2, 12)),
        lambda w: w.view(torch.int32).zero_(),
        lambda w: setattr(w, "data", w.data + 1),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: F.embedding(INDICES, w, max_norm=0.1),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(write):
    weight = packed(nn.Embedding(20, 12)).weight
    before = weight.packed.clone()
    with pytest.raises(RuntimeError, match="packed table"):
        write(weight)
    assert torch.equal(weight.packed, before)


def test_it_moves_copies_and_stays_tied(device):
    model = tables()
    model.b.weight = model.a.weight
    with torch.inference_mode():
        quantize_(model, {"embedding": "int4"})
    weight, twin = model.a.weight, copy.deepcopy(model)
    model.to(device, torch.float16)
    assert model.a.weight is model.b.weight is weight and twin.a.weight is twin.b.weight
    assert weight.packed.device.type == weight.device.type == device
    assert torch.equal(model.a(INDICES.to(device)).cpu(), twin.a(INDICES).half())
    assert twin.share_memory().a.weight.packed.is_shared() and twin.a.weight.is_shared()
    with pytest.raises(RuntimeError, match="save_checkpoint"):
        weight.storage()


def test_state_dicts_load_either_way(monkeypatch):
    original, file = tables(), io.BytesIO()
    model = packed(original)
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    floats = original.state_dict()
    for into, source in ((packed(tables()), state), (packed(tables()), floats), (tables(), state)):
        into.load_state_dict(source)
        assert torch.equal(into.a(INDICES), model.a(INDICES))
    with pytest.raises(RuntimeError, match="stored differently"):
        packed(tables(), "fp8").load_state_dict(state)
    monkeypatch.setattr(stored_tables, "_PICKLE_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        torch.load(io.BytesIO(file.getvalue()))


def test_each_float_table_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive = tables(c=nn.Embedding(5, 4)), []
    old = [weakref.ref(p.untyped_storage()) for p in model.parameters()]

    def count(*args):
        alive.append(sum(storage() is not None for storage in old))
        return pack_rows(*args)

    monkeypatch.setattr(stored_tables, "pack_rows", count)
    quantize_(model, {"embedding": "int8"})
    assert alive == [3, 2, 1] and all(storage() is None for storage in old)


def test_what_is_selected():
    model = tables(c=nn.Embedding(5, 4), linear=nn.Linear(16, 16))
    with warnings.catch_warnings(action="error"):
        small = packed(model, {"a": "int2", "*": "fp8"}, exclude="c")
        assert formats(small) == {"a.weight": "int2", "b.weight": "fp8"}
        assert type(small.linear.weight) is nn.Parameter
        quantize_(small, {"embedding": {"a": "int2", "c": "int8"}})
        assert len(formats(small)) == 3 and isinstance(small.linear.weight, QuantizedWeight)
    with pytest.warns(UserWarning, match="changed nothing"):
        assert not formats(packed(model, None))


def tie_head(model):
    model.head = nn.Linear(12, 20, bias=False)
    model.head.weight = model.a.weight


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda m: setattr(m.a, "max_norm", 1.0), {}, "max_norm"),
        (
            lambda m: (tie_head(m), setattr(m.a, "max_norm", 1.0)),
            {"quantize_head": "plain"},
            "max_n",
        ),
        (tie_head, {}, "tied to the head head.*quantize_head"),
        (lambda m: setattr(m.b, "weight", m.a.weight), {"exclude": "b"}, "the table of b"),
        (lambda m: setattr(m, "output", m.a.weight), {}, "the parameter 'output'"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.a), {}, "parametrization"),
    ],
)
def test_a_table_that_stays_float_says_why(change, options, reason):
    change(model := tables(c=nn.Embedding(5, 4)))
    with pytest.warns(UserWarning, match=f"table of a stays in high precision.*{reason}"):
        quantize_(model, {"embedding": "int8", **options})
    assert type(model.a.weight.data) is torch.Tensor and "c.weight" in formats(model)


def test_a_table_tied_to_an_fp8_head_is_stored_once():
    tie_head(model := tables())
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            quantize_(model, {"embedding": "int4", "quantize_head": "plain"})
    assert model.a.weight is model.head.weight and isinstance(model.a.weight, QuantizedWeight)
    assert formats(model) == {"b.weight": "int4"}


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("options", [{}, {"embedding": "int4"}])
def test_the_readers_of_a_tied_table_are_reported(options):
    tie_head(model := tables())
    model.b.weight = model.a.weight
    model.function = lambda m, indices: (m.head(m.a(indices)), m.b(indices))
    quantize_(model, {"quantize_head": "plain"})
    report = explain(model, INDICES[:6].view(2, 3), **options)
    found = [(op.fqn, op.format, op.input_shape, op.weight_shape) for op in report.ops]
    assert found[0] == ("a", "fp8", (2, 3), (20, 12)) and len(found) == 3
    assert list(reasons(report)) == ["b"] and "dequantizes its table" in reasons(report)["b"]


@pytest.mark.parametrize("format", [*row_formats.FORMATS, None])
def test_tables_and_weights_take_their_own_values_back_unchanged(monkeypatch, format):
    monkeypatch.setattr(row_reference, "CPU_CHUNK", 64)
    model = nn.Embedding(20, 12) if format else nn.Linear(12, 20)
    quantize_(model.bfloat16(), {"embedding": format})
    weight, before = model.weight, copy.deepcopy(model.weight)
    values = weight.dequantize()
    weight.copy_(values)  # As DDP's broadcast does on the first rank.
    assert all(map(torch.equal, weight._parts(), before._parts()))
    assert weight.tolist() == values.tolist() and weight.float().numpy().shape == (20, 12)
    values[-1] = 3
    assert weight.copy_(values)[-1].tolist() == [3] * 12
    with pytest.raises(RuntimeError, match="view as another dtype"):
        weight.view(torch.int16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.b.weight.data[7, 3].fill_(math.nan), "table of b .* row 7 .* nan"),
        (lambda m: m.b.weight.data[8, 0].fill_(-math.inf), "table of b .* row 8 .* -inf"),
        (lambda m: m.b.weight.data[9, 5].fill_(1e7), "table of b .* row 9 .* float16 scale"),
        (lambda m: m.b.to("meta"), "of b is on the meta device"),
        (lambda m: m.b.double(), "of b is torch.float64"),
        (lambda m: setattr(m, "b", nn.Embedding(4, 7)), "of b has dimension 7.*multiple of 2"),
        (lambda m: quantize_(m.b, {"embedding": "fp8"}), "of b is packed as 'fp8'"),
        (lambda m: setattr(m.b, "weight", m.a.weight), "different formats"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(change, message):
    model = Model(None, linear=nn.Linear(16, 16), **dict(tables().named_children()))
    change(model)
    with pytest.raises(ValueError, match=message):
        quantize_(model, {"embedding": {"a": "int8", "b": "int4"}})
    assert type(model.linear.weight) is type(model.a.weight) is nn.Parameter
