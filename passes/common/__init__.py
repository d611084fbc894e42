"""The passes that belong to no single op family."""
