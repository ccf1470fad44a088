"""Make a new checkpoint from an old one, which never changes."""
