"""Keeps tuned configs: the records, how a winner follows from them, and the stores that hold them.

`database.Database` is the entry point. `records` says what is stored, `partitions` where it is filed, and
`resolve` which entry wins. Nothing here imports torch or the tuner.
"""
