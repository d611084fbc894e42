"""The family of attention without gradients."""

from fp8_compile.passes.attention import match, profitability, rewrite
from fp8_compile.passes.family import Family

FAMILY = Family(
    "attention",
    match.find_attention,
    profitability.review,
    rewrite.rewrite_attention,
    select=profitability.select,
)
