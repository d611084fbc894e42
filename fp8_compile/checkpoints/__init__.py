"""Reading and writing FP8 checkpoints, in the layouts that other servers use."""
