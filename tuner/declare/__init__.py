"""What an author declares about a kernel: its space, its shape and its buckets."""
