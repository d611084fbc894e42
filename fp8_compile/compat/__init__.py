"""The private APIs of torch, and every patch of another library."""
