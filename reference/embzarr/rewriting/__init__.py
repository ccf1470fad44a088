"""The commands that make a new checkpoint, or a new run, from an old one."""
