"""The family of experts: a stack of weight matrices, each with its own tokens."""

from fp8_compile.passes.experts import match, profitability, rewrite
from fp8_compile.passes.family import Family

# The report lists a stack as one linear.
FAMILY = Family("linear", match.find_experts, profitability.review, rewrite.rewrite_experts)
