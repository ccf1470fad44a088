"""Questions about a checkpoint's values, without torch. Each is a function that returns a frozen report."""
