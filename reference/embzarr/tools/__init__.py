"""Import, export, quantize and summarise checkpoints, without torch."""
