"""Architectures from `transformers` and `diffusers`, built small from their configs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

WIDTH, HIDDEN, HEADS, VOCABULARY, BATCH, LENGTH = 64, 128, 4, 256, 2, 24


@dataclass(frozen=True)
class Architecture:
    library: str
    build: Callable[[Any], nn.Module]
    inputs: Callable[[], dict[str, Any]]
    # Globs over the names of the head's and the routers' parameters, which the share leaves out.
    aside: tuple[str, ...] = ()
    # Float32 weights under autocast, in place of bfloat16 ones.
    autocast: bool = False

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build(import_module(self.library)).eval()


def _ids() -> Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def _text() -> dict[str, Any]:
    return {"input_ids": _ids(), "use_cache": False}


def _translation() -> dict[str, Any]:
    return {**_text(), "decoder_input_ids": _ids()}


def _speech() -> dict[str, Any]:
    features = torch.randn(BATCH, 16, 2 * LENGTH)
    return {"input_features": features, "decoder_input_ids": _ids(), "use_cache": False}


def _latents() -> dict[str, Any]:
    steps, labels = torch.randint(10, (2, BATCH))
    return {"hidden_states": torch.randn(BATCH, 4, 8, 8), "timestep": steps, "class_labels": labels}


def _latents_and_prompt() -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(BATCH, LENGTH, 16),
        "encoder_hidden_states": torch.randn(BATCH, LENGTH, 32),
        "pooled_projections": torch.randn(BATCH, 32),
        "timestep": torch.rand(BATCH),
        "img_ids": torch.randint(8, (LENGTH, 3)),
        "txt_ids": torch.zeros(LENGTH, 3, dtype=torch.int64),
    }


def _transformers(
    name: str,
    inputs: Callable[[], dict[str, Any]] = _text,
    aside: tuple[str, ...] = (),
    autocast: bool = False,
    **settings: Any,
) -> Architecture:
    def build(library: Any) -> nn.Module:
        kind = getattr(library, name)
        return kind(kind.config_class(**settings))

    return Architecture("transformers", build, inputs, ("lm_head.*", *aside), autocast)


def _diffusers(name: str, inputs: Callable[[], dict[str, Any]], **settings: Any) -> Architecture:
    settings |= {"num_attention_heads": HEADS, "attention_head_dim": WIDTH // HEADS}
    return Architecture("diffusers", lambda library: getattr(library, name)(**settings), inputs)


_encoder = partial(
    _transformers,
    hidden_size=WIDTH,
    intermediate_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=HEADS,
)
_decoder = partial(
    _encoder, vocab_size=VOCABULARY, num_key_value_heads=HEADS // 2, head_dim=WIDTH // HEADS
)
_t5 = partial(
    _transformers,
    inputs=_translation,
    vocab_size=VOCABULARY,
    d_model=WIDTH,
    d_ff=HIDDEN,
    d_kv=WIDTH // HEADS,
    num_heads=HEADS,
    num_layers=2,
    num_decoder_layers=2,
)
# So many for so few tokens that some get none.
_EXPERTS = 32
_mixtral = partial(_decoder, "MixtralForCausalLM", aside=("*.gate.*",), num_local_experts=_EXPERTS)

ZOO = {
    "llama": _decoder("LlamaForCausalLM"),
    "qwen3": _decoder("Qwen3ForCausalLM"),
    "gemma3": _decoder("Gemma3ForCausalLM"),
    "gpt2": _transformers(
        "GPT2LMHeadModel",
        vocab_size=VOCABULARY,
        n_embd=WIDTH,
        n_layer=2,
        n_head=HEADS,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "bert": _encoder(
        "BertForMaskedLM", lambda: {"input_ids": _ids()}, ("*.decoder.*",), vocab_size=VOCABULARY
    ),
    "t5": _t5("T5ForConditionalGeneration"),
    "vit": _encoder(
        "ViTForImageClassification",
        lambda: {"pixel_values": torch.randn(BATCH, 3, 32, 32)},
        image_size=32,
        patch_size=8,
        num_labels=10,
    ),
    "whisper": _transformers(
        "WhisperForConditionalGeneration",
        _speech,
        ("proj_out.*",),
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        num_mel_bins=16,
        max_source_positions=LENGTH,
        **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": HEADS for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": HIDDEN for part in ("encoder", "decoder")},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    ),
    "dit": _diffusers(
        "DiTTransformer2DModel", _latents, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    ),
    "flux": _diffusers(
        "FluxTransformer2DModel",
        _latents_and_prompt,
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ),
    "mixtral": _mixtral(experts_implementation="grouped_mm"),
    "mixtral-autocast": _mixtral(experts_implementation="grouped_mm", autocast=True),
    "qwen3-moe": _decoder(
        "Qwen3MoeForCausalLM",
        aside=("*.gate.*",),
        moe_intermediate_size=WIDTH,
        num_experts=_EXPERTS,
        num_experts_per_tok=2,
        experts_implementation="batched_mm",
    ),
    "deepseek-v3": _encoder(
        "DeepseekV3ForCausalLM",
        aside=("*.gate.*",),
        vocab_size=VOCABULARY,
        num_key_value_heads=HEADS,
        moe_intermediate_size=WIDTH,
        n_routed_experts=_EXPERTS,
        num_experts_per_tok=2,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=16,
    ),
    "gpt-oss": _decoder(
        "GptOssForCausalLM",
        aside=("*.router.*",),
        num_local_experts=_EXPERTS,
        num_experts_per_tok=2,
    ),
    "llama4": _decoder(
        "Llama4ForCausalLM",
        aside=("*.router.*",),
        intermediate_size_mlp=HIDDEN,
        num_local_experts=32,
    ),
    "switch": _t5(
        "SwitchTransformersForConditionalGeneration",
        aside=("*.router.*",),
        num_experts=_EXPERTS,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    "jetmoe": _transformers(
        "JetMoeForCausalLM",
        aside=("*.router.*",),
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=1,
        num_key_value_heads=2,
        kv_channels=16,
        num_local_experts=4,
    ),
}
