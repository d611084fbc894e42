"""The family of linears: one weight matrix, and up to three matmuls."""
