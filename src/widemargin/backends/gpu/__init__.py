"""The CUDA backend, written in PyTorch and Triton. It is imported only when it is selected."""
