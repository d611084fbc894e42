"""A vocabulary head and its cross-entropy, as one op."""
