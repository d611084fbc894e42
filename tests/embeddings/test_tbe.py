"""`TableBatchedEmbedding` as a module: its arguments, methods, state and bad input."""

import copy
import io
import warnings

import pytest
import torch
from embedding_helpers import REFERENCE_AND_KERNEL, ROW_TYPES, call, random_bags, tbe
from helpers import Model, fp8

from fp8_compile import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
    TableBatchedEmbedding,
    pack_rows,
    unpack_rows,
)
from fp8_compile.ops.embedding import tbe as tbe_ops

MIXED = [(6, 12, name) for name in ROW_TYPES]


@pytest.fixture(autouse=True)
def no_pending_warning():
    for device in ["cpu", "cuda:0"][: 1 + torch.cuda.is_available()]:
        tbe_ops._fault_flag(torch.device(device)).zero_()


def counting(row_type="int8", **options):
    """A table of 4 rows by 8, in which every value of row r is r + 1."""
    values = torch.arange(1.0, 5)[:, None].repeat(1, 8)
    pair = {
        "int8": (values.byte(), torch.tensor([[1.0, 0]] * 4).half().view(torch.uint8)),
        "fp16": (values.half().view(torch.uint8), None),
        "fp8": (values.to(torch.float8_e4m3fn).view(torch.uint8), None),
    }[row_type]
    return tbe([(4, 8, row_type)], weight_lists=[pair], **options)


def sums(module, where, indices, offsets):
    out = call(module, where, torch.tensor(indices).int(), torch.tensor(offsets).int())
    assert out.eq(out[:, :1]).all()
    return out[:, 0].tolist()


@REFERENCE_AND_KERNEL
@pytest.mark.filterwarnings("ignore:TableBatchedEmbedding repaired")
@pytest.mark.parametrize("mode", ["warning", "ignore"])
def test_bad_input_is_repaired_and_not_written_to(where, mode):
    device = "cuda" if where == "cuda" else "cpu"
    module = counting(bounds_check_mode=mode)
    for indices, offsets, expected in (
        ([0, 1, 2], [0, 1, 50, 3], [1, 5, 0]),
        ([4, -2, 3], [0, 1, 2, 3], [1, 1, 4]),
    ):
        given = [torch.tensor(x, device=device) for x in (indices, offsets)]
        assert call(module, where, *given)[:, 0].tolist() == expected
        assert [x.tolist() for x in given] == [indices, offsets]
    assert module.bounds_check_warning.item() == (4 if mode == "warning" else 0)


@REFERENCE_AND_KERNEL
@pytest.mark.parametrize(("mode", "n_warnings"), [("warning", 1), ("ignore", 0)])
def test_a_repair_is_warned_of_by_the_next_call(where, mode, n_warnings):
    module = counting(bounds_check_mode=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [sums(module, where, [i], [0, 1]) for i in (9, 1, 2)] == [[1], [2], [3]]
    assert sum("repaired its input" in str(w.message) for w in caught) == n_warnings


@REFERENCE_AND_KERNEL
def test_fatal_names_the_fault(where):
    remapping = torch.tensor([3, -1, 7, 0, 0])
    module = counting(bounds_check_mode="fatal", index_remapping=[remapping])
    for indices, offsets, message in (
        ([0, 1, 3], [0, 1, 50, 3], r"offsets\[2\] is 50"),
        ([0, 1, 3], [0, 1, 2, 2], r"offsets\[3\] is 2.*number of indices, 3"),
        ([0, 5], [0, 2], r"indices\[1\] is 5, but feature 0 has 5 rows"),
        ([2], [0, 1], r"indices\[0\] is remapped to 7, but feature 0 has 4 rows"),
    ):
        with pytest.raises(RuntimeError, match=message):
            sums(module, where, indices, offsets)
    assert sums(module, where, [0, 1, -1, 4], [0, 4]) == [5]


@REFERENCE_AND_KERNEL
def test_no_indices(where):
    none = torch.zeros(0, dtype=torch.int32)
    assert call(counting(), where, none, torch.tensor([0])).shape == (0, 8)
    assert torch.equal(call(counting(), where, none, torch.tensor([0, 0, 0])), torch.zeros(2, 8))


@REFERENCE_AND_KERNEL
@pytest.mark.parametrize("row_type", ["fp16", "fp8"])
def test_a_pruned_index_in_a_float_table(where, row_type):
    assert sums(counting(row_type), where, [0, -1, 1, 3], [0, 3, 4]) == [3, 4]


@REFERENCE_AND_KERNEL
def test_strided_input(where):
    device = "cuda" if where == "cuda" else "cpu"
    given = ([0, 1, 3], [0, 2, 3], [1.0, 2, 3])
    strided = (torch.tensor(x, device=device).repeat_interleave(2)[::2] for x in given)
    assert call(counting(), where, *strided)[:, 0].tolist() == [5, 12]


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
def test_tables_from_pack_rows(device, format):
    rows = pack_rows(torch.randn(5, 12), format, layout="tbe")
    module = TableBatchedEmbedding(
        [("t", 5, 12, format.replace("fp8", "fp8_rowwise"), EmbeddingLocation.DEVICE)],
        pooling_mode=PoolingMode.NONE,
        device=device,
        bounds_check_mode=BoundsCheckMode.FATAL,
        weight_lists=[(rows[:, 4:], rows[:, :4])],
        output_dtype=SparseType.BF16,
    )
    expected = unpack_rows(rows, format, layout="tbe", dtype=torch.bfloat16)
    assert torch.equal(module(torch.arange(5), torch.tensor([0, 5])).cpu(), expected)


def test_views_and_updates_write_to_the_tables():
    module = counting(row_alignment=16)
    ((codes, scale, bias),) = module.split_embedding_weights_with_scale_bias(2)
    codes[0], scale[1], bias[2] = 9, 10, 0.5
    assert sums(module, "cpu", [0, 1, 2, 3], [0, 1, 2, 3, 4]) == [9, 20, 3.5, 4]
    ((rows, _),) = module.split_embedding_weights(False)
    module.embedding_inplace_update([0, 0], [[3, 3], [2]], [rows[[2, 1]], rows[:1, :12]])
    module.initialize_weights()
    assert sums(module, "cpu", [2, 3], [0, 1, 2]) == [9, 20]


def test_a_refused_write_changes_nothing():
    module = tbe([(3, 8, "int8"), (3, 8, "fp16")])
    before = module.weights.clone()
    (codes, pair), (halves, _) = ((c * 0, p) for c, p in module.split_embedding_weights())
    row = torch.zeros(1, 12, dtype=torch.uint8)
    for method, args, message in (
        ("assign_embedding_weights", [[(codes, pair)]], "for 1 tables, and the module has 2"),
        ("assign_embedding_weights", [[(codes, None), (halves, None)]], "scale and bias of table"),
        ("assign_embedding_weights", [[(codes, pair), (halves, pair)]], "no scale or bias"),
        ("assign_embedding_weights", [[(codes, pair), (halves[:1], None)]], r"shape \(3, 16\)"),
        ("assign_embedding_weights", [[(codes, pair), (halves.half(), None)]], "must be a uint8"),
        ("assign_embedding_weights", [[codes, halves]], "needs a pair"),
        ("embedding_inplace_update", [[0, 0], [[0], [3]], [row, row]], "from 0 to 2, not 3"),
        ("embedding_inplace_update", [[0, 1], [[0], [0]], [row, row]], r"shape \(1, 16\)"),
        ("set_index_remappings", [[None, torch.tensor([2**32])]], "indices_dtype=torch.int64"),
        ("set_index_remappings", [[None, torch.ones(2)]], "int32 or int64"),
    ):
        with pytest.raises(ValueError, match=message):
            getattr(module, method)(*args)
    assert torch.equal(module.weights, before) and not module.index_remappings_array.numel()


def blank(tables, **options):
    specs = [("", *table, "device") for table in tables]
    return TableBatchedEmbedding(specs, **{"device": "cpu", "output_dtype": "fp32", **options})


@pytest.mark.parametrize("route", ["copy", "assign", "to_empty", "realigned"])
def test_state_dict_holds_the_tables(device, route):
    remapping = [torch.tensor([5, -1, 0, 2, 2, 1])] + [None] * (len(MIXED) - 1)
    saved = torch.nn.Sequential(tbe(MIXED, device, index_remapping=remapping))
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    untouched = copy.deepcopy(state)

    options = {"device": "meta" if route in ("assign", "to_empty") else device}
    options["row_alignment"] = 16 if route == "realigned" else 1
    loaded = torch.nn.Sequential(blank(MIXED, **options))
    if route == "to_empty":
        loaded.to_empty(device=device)
    loaded.load_state_dict(state, assign=route == "assign")

    inputs = random_bags([3, 2] * len(MIXED), 6)
    for module in (loaded, copy.deepcopy(loaded)):
        assert torch.equal(module[0](*inputs), saved[0](*inputs))
    assert all(torch.equal(state[key], untouched[key]) for key in untouched)


def test_a_state_dict_of_other_tables_is_refused():
    module = tbe([(4, 8, "fp8")])
    own = copy.deepcopy(module.state_dict())
    for state, message in (
        (tbe([(8, 4, "fp8")]).state_dict(), "table 0 has rows=8 there and 4 here"),
        (tbe([(4, 8, "fp8")], fp8_exponent_bias=9).state_dict(), "exponent_bias=9 there"),
        (tbe([(4, 8, "fp8")] * 2).state_dict(), "it has 2 tables"),
        ({**own, "weights": own["weights"].half()}, "one was cast"),
        ({"weights": own["weights"] * 0}, "lacks"),
    ):
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state, strict=False)
    assert torch.equal(module.weights, own["weights"])


def test_a_look_up_needs_weights():
    module, inputs = blank([(4, 8, "int8")]), random_bags([2], 4)
    module.load_state_dict({}, strict=False)
    with pytest.raises(RuntimeError, match="no values yet"):
        module(*inputs)
    module.initialize_weights()
    assert not module(*inputs).any()


@pytest.mark.parametrize(
    "options",
    [
        {"uvm_host_mapped": True},
        {"cache_load_factor": 0.5, "cache_algorithm": "lfu", "cache_sets": 8},
        {"enforce_hbm": True, "gather_uvm_cache_stats": True, "cache_reserved_memory": 1e6},
    ],
)
def test_options_for_managed_memory_change_nothing_where_no_table_is_managed(options):
    tables, inputs = [(4, 8, "int8")], random_bags([1, 2], 4)
    assert torch.equal(tbe(tables, **options)(*inputs), tbe(tables)(*inputs))


def spec(rows=4, dim=8, row_type="int8", location="host"):
    return {"embedding_specs": [("t", rows, dim, row_type, location)]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (spec(location=EmbeddingLocation.MANAGED_CACHING), "MANAGED_CACHING of table 't' is not"),
        (spec(location="managed"), "MANAGED of table 't' is not offered"),
        (spec(row_type="int5"), "Unknown row type 'int5'"),
        (spec(row_type="bf16"), "BF16 is an output type"),
        (spec(row_type="int2", dim=6), "dimension 6, but int2 rows need a multiple of 4"),
        (spec(rows=-1), "row count of table 't'"),
        ({"embedding_specs": []}, "at least one table"),
        ({"embedding_specs": [(4, 8)]}, r"embedding_specs\[0\] must be"),
        ({"device": "cuda"}, "location HOST"),
        (spec(location="managed") | {"uvm_host_mapped": True}, "MANAGED of table 't' is not"),
        ({"reverse_qparam": True}, "reverse_qparam is not offered"),
        ({"scale_bias_size_in_bytes": 8}, "scale_bias_size_in_bytes is not offered"),
        ({"output_dtype": SparseType.INT8}, "output_dtype=.* is not offered"),
        ({"pooling_mode": "max"}, "Unknown pooling_mode 'max'"),
        ({"pooling_mode": BoundsCheckMode.NONE}, "Unknown pooling_mode"),
        ({"feature_table_map": [0, 1]}, "from 0 to 0, not 1"),
        ({"feature_table_map": []}, r"no feature for the tables \[0\]"),
        ({"row_alignment": 0}, "row_alignment must be"),
        ({"fp8_exponent_bits": 8}, "from 1 to 7"),
        (
            {
                "embedding_specs": [("", 1, d, "fp16", "host") for d in (2, 4)],
                "pooling_mode": "none",
            },
            r"one dimension, and these have \[2, 4\]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        TableBatchedEmbedding(**{**spec(), **options})


def test_input_of_the_wrong_form():
    module = tbe([(4, 8, "int8")] * 2)
    indices, offsets = random_bags([1, 2], 4)
    for inputs, message in (
        ((indices.float(), offsets), "indices must be a 1-D int32 or int64"),
        ((indices[None], offsets), r"shape \(1, 3\)"),
        ((indices, offsets.tolist()), "not a list"),
        ((indices, offsets[:-1]), r"has 2 entries, and needs 2 \* batch \+ 1"),
        ((indices, offsets[:0]), "has 0 entries"),
        ((indices, offsets, torch.ones(2)), "must be 3 floats"),
    ):
        with pytest.raises(ValueError, match=message):
            module(*inputs)
    with pytest.raises(ValueError, match="has 2 entries"):
        module.prefetch(indices, offsets[:-1])


@pytest.mark.filterwarnings("ignore:TableBatchedEmbedding repaired")
@pytest.mark.parametrize("mode", ["warning", "fatal", "ignore"])
def test_it_compiles_as_one_graph_for_any_batch(device, mode):
    module = tbe(MIXED[:2], device, bounds_check_mode=mode)
    compiled = torch.compile(module, backend="fp8", fullgraph=True, dynamic=True)
    for call_number, lengths in enumerate(([2, 3] * 2, [1, 0, 6] * 2)):
        inputs = [x.to(device) for x in (*random_bags(lengths, 6), torch.randn(sum(lengths)))]
        with torch.compiler.set_stance("fail_on_recompile" if call_number else "default"):
            assert torch.equal(compiled(*inputs), module(*inputs))
    inputs[0][0] = 6
    if mode == "fatal":
        with pytest.raises(IndexError, match=r"indices\[0\] is 6"):
            compiled(*inputs)
    else:
        compiled(*inputs)
        assert module.bounds_check_warning.item() == (mode == "warning")


def test_it_feeds_a_linear_that_trains(device, no_codegen):
    model = Model(
        lambda self, *inputs: self.linear(self.tables(*inputs)),
        tables=tbe([(6, 32, "int8")]),
        linear=torch.nn.Linear(32, 16),
    ).to(device)
    inputs = [x.to(device) for x in random_bags([4] * 16, 6)]
    gradients = [
        torch.autograd.grad(run(*inputs).sum(), model.linear.weight)[0]
        for run in (model, fp8(model))
    ]
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["warning", "fatal"])
def test_cuda_graphs(mode):
    module = tbe(MIXED[:2], "cuda", bounds_check_mode=mode)
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = [x.cuda() for x in random_bags([3, 70, 0, 5], 6)]
        assert torch.equal(compiled(*inputs), module(*inputs))


@pytest.mark.gpu
def test_a_look_up_does_not_wait_for_the_gpu():
    module, inputs = tbe(MIXED[:2], "cuda"), [x.cuda() for x in random_bags([3, 70], 6)]
    expected = module(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = module(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, expected)
