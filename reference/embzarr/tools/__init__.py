"""What the commands do, without torch: each is a function that returns a frozen report."""
