"""The checkpoints of one training job, in one folder: their order, which to restore, and which to delete."""
