"""What an author says about a kernel: its space, its shape and its buckets."""
