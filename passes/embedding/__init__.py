"""The family of look-ups in embedding tables."""
