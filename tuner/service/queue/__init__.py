"""The queue: jobs as plain data, on RQ, in the Redis of the database. Nothing here imports torch."""
