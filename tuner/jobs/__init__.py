"""Jobs: `tune`, `check`, `verify` and `warmup`. `api` is the way in, and `results` what comes out.

    tuning     a whole job: start at `run_tuning`
      attempt  one workload: `searching`, then `finals`, then the entry that `winner` makes
    checking   `check`
    verify/    `verify`
    running    a job from a command line or a file: `job_file` reads a `request`, and `plan` checks it
    missed     tuning the calls that missed; `unserved` says how each stands here

They share `problems` and `workloads` (what is tuned), `standard` (what counts as right), `ledger` (the stored
trials) and `race` (timing side by side).
"""
