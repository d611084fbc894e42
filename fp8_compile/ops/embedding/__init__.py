"""The ops that pack, unpack and look up the rows of embedding tables."""
