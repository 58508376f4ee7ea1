"""Moving records between databases and files, comparing databases, and pruning them."""
