"""The Triton kernels. They use no library of one vendor's functions, so the interpreter can run them all."""
