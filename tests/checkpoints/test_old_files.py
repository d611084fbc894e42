"""Files that an earlier commit wrote still open, and give the outputs that they gave then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved_models import load, outputs

from fp8_compile import pack_rows, unpack_rows

FIXTURES = Path(__file__).parent / "fixtures"
OUTPUTS = load_file(FIXTURES / "outputs.safetensors")
ROWS = load_file(FIXTURES / "packed_rows.safetensors")


@pytest.mark.filterwarnings("ignore:.*weight_only")
@pytest.mark.parametrize("name", sorted(OUTPUTS))
def test_a_saved_model_gives_the_same_outputs(no_codegen, name):
    # The tolerance is for the order of a sum, which depends on the processor.
    torch.testing.assert_close(outputs(load(FIXTURES / "models" / name)), OUTPUTS[name])


@pytest.mark.parametrize("key", sorted(key for key in ROWS if key.endswith(".bytes")))
def test_packed_rows_have_the_same_bytes_and_values(key):
    format, layout, _ = key.split(".")
    values = unpack_rows(ROWS[key], format, layout=layout, dim=ROWS["table"].size(1))
    assert torch.equal(values, ROWS[f"{format}.{layout}.values"])
    assert torch.equal(pack_rows(ROWS["table"], format, layout=layout), ROWS[key])


def test_a_whole_table_batched_module_that_was_pickled():
    saved = torch.load(FIXTURES / "table_batched_module.pt", weights_only=False)
    assert torch.equal(saved["module"](saved["indices"], saved["offsets"]), saved["output"])
