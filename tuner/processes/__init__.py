"""The child processes of a job. Every config is compiled and run in one, so that it cannot take the job down.

device        all the processes for one device: start here
forkserver    the process that each child is forked from
child         one child, and the typed requests that it answers
compile_pool  a child for each core, which builds binaries
runner        the one child that checks and times, as the job sees it
harness       the same from inside, with the `cases` that it runs configs on
transfer      how a call's real arguments reach it
"""
