"""The family of look-ups in embedding tables."""

from fp8_compile.passes.embedding import match, profitability, rewrite
from fp8_compile.passes.family import Family

FAMILY = Family("embedding", match.find_look_ups, profitability.review, rewrite.rewrite_look_ups)
