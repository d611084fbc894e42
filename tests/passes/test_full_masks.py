"""A mask that hides nothing is dropped before torch chooses a kernel. Every other mask stays."""

import pytest
import torch
import torch.nn.functional as F
from helpers import fp8, masks_in, randn, sqnr

import fp8_compile


def rows(n, device, *start):
    return (torch.arange(*start, n, device=device) + 0)[None, None, :, None]


def written_to(x, value):
    x[:, :, 0, 0] = value
    return x


def written_through_its_base(n, device):
    mask = (base := rows(n, device) >= 0).expand(2, -1, n, n)
    written_to(base, False)
    return mask


# Each of these hides the first query's keys, which gives it zeros.
OTHERS = {
    "another bound": lambda n, device: (rows(n, device) >= 1).expand(2, -1, n, n),
    "another start": lambda n, device: (rows(n - 1, device, -1) >= 0).expand(2, -1, n, n),
    "an offset": lambda n, device: (rows(n, device) + -1 >= 0).expand(2, -1, n, n),
    "written places": lambda n, device: (written_to(rows(n, device), -1) >= 0).expand(2, -1, n, n),
    "a written base": written_through_its_base,
}


def attend(x, make_mask):
    return F.scaled_dot_product_attention(*x, attn_mask=make_mask(x.size(3), x.device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_that_hides_nothing_is_dropped(sm90_device, dynamic):
    def full(n, device):
        return (rows(n, device) >= 0).expand(2, -1, n, n)

    x = randn(3, 2, 2, 40, 64, device=sm90_device)
    with fp8_compile.capture() as report, torch.no_grad():
        assert sqnr(attend(x, full), fp8(attend, dynamic=dynamic)(x, full)) > 40
    assert len(report.graphs) == 1 and masks_in(report) == [False]


@pytest.mark.parametrize("name", OTHERS)
def test_a_mask_that_hides_a_row_stays(no_codegen, name):
    x = randn(3, 2, 2, 40, 64).detach()
    got = fp8(attend)(x, OTHERS[name])
    assert not got[:, :, 0].any() and sqnr(attend(x, OTHERS[name]), got) > 40


def test_a_whole_encoder_gets_a_fused_kernel_with_no_mask(sm90_device):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "image_size": 64}
    config = hf.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = hf.ViTModel(config).to(sm90_device, torch.bfloat16)
    images = randn(2, 3, 64, 64, device=sm90_device)
    with fp8_compile.capture() as report, torch.no_grad():
        assert sqnr(model(images).last_hidden_state, fp8(model)(images).last_hidden_state) > 20
    assert len(report.graphs) == 1 and masks_in(report) == [False]
