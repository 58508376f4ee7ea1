"""The child processes of a job, in which every config is compiled and run. `veritune worker` is not here.

    rig          all the children for one device
      spawner    starts the fork server (`forkserver`), from which each child is forked
      compilers  a child for each core, which builds binaries
      runner     the one child that checks and times
    station      what a job does with them for one workload
    process      one child as its parent sees it; `messages` and `shipping` are what travels

Inside a child, `child` takes each request, and hands those about a workload to its `bench`.
"""
