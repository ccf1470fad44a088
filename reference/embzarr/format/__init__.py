"""The format as data: manifests, rules, the optimizer record, and box arithmetic. No checkpoint I/O."""
