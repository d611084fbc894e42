"""The passes that serve every op family."""
