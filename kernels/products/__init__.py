"""Matrix products, and what other kernels that multiply tiles share with them."""
