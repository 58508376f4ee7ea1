"""The base of the dispatch modes through which veritune watches the torch ops of other people's code."""

from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first op imports Dynamo, which costs each new process two seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Else a torch.compile'd kernel would be checked in eager mode, and timed compiled.
