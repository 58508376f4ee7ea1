"""`verify`. Start at `verifying`: it picks the entries, and the `verifier` takes each in turn.

`rebuilding` makes an entry's call again, `succession` says whether it still needs a look, and `examining`
checks and times its config.
"""
