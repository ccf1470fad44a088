"""What each library's modules and optimizers hold, as live entries."""
