"""Foreign layouts as flat lists of tensors and values. Nothing here knows what a table is."""
