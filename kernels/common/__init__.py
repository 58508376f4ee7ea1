"""Code that several built-in kernels share."""
