"""TorchRec's modules and FBGEMM's kernels. It is imported only once the program has imported TorchRec."""
