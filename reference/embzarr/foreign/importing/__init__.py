"""`import_checkpoint`: the one pipeline from a source's contents to a checkpoint. `steps` has its outline."""
