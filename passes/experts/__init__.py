"""The family of experts: a stack of weight matrices, each with its own tokens."""
