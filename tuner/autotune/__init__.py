"""Serves and tunes kernels that were written for `triton.autotune`.

A launch enters at adapter.py. The first launch with a key is described as a call of an ordinary `Kernel`
(kernel.py), which is looked up like any other. Later launches go through direct_launch.py.

Inside `vt.tuning()`, tuning.py decides which keys to tune, and job.py tunes one, with the checks that
checks.py declares. A serving process imports neither of the last two. With a budget, program_budget.py
shares it out by what usage.py has measured.

added_configs.py finds what has joined a list since it was tuned, and standalone.py lets `vt.tune` and the
other jobs take a kernel that declares `inputs`.

dead_inputs.py serves a winner that overwrites an input, to callers that liveness.py has seen drop it unread.

`veritune run` puts boot/ on PYTHONPATH, from where takeover.py gives every `triton.autotune` kernel an
adapter. event_log.py carries what happened back to the command. Its --check is check.py, and its --profile is
profiler.py.
"""
