"""The queue: jobs as plain data, which RQ keeps in the database's Redis. Nothing here imports torch."""
