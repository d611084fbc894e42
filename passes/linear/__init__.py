"""The family of linears: one weight matrix, and up to three matmuls."""

from fp8_compile.passes.family import Family
from fp8_compile.passes.linear import match, profitability, rewrite

FAMILY = Family("linear", match.find_linears, profitability.review, rewrite.rewrite_linears)
