"""What is built on the backend: `enable` and `explain`."""
