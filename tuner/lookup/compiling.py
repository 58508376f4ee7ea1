"""A call under torch.compile. Dynamo traces `trace`, which has the lookup done while it waits."""

from typing import Any

from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import torch_ops
from veritune.tuner.lookup.launching import Launcher
from veritune.tuner.lookup.torch_tracing import Frame
from veritune.tuner.scope.symbols import never_trace

_MOST_DECLINES = 1000


def trace(kernel: Function, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from torch._dynamo.comptime import comptime

    for declined in range(_MOST_DECLINES):  # noqa: B007 (`_decide` reads it)
        answer: list[Any] = []
        comptime(_decide)
        if not answer:  # The graph broke inside the kernel, and this is not being traced after all.
            return _untraced(kernel, args, kwargs)
        if len(answer) > 1:
            return torch_ops.call(*answer)
        if launcher.graphs.stamp:  # Reading it guards the graph on it.
            try:
                return launcher.function(*args, **kwargs, config=answer[0])
            except NotApplicable:
                continue
    raise NotApplicable("Every config that was tried declined.")


@never_trace
def _untraced(kernel: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kernel(*args, **kwargs)


def _decide(context: Any) -> None:
    frame = Frame(context)
    launcher, declined = frame.value("launcher"), frame.value("declined")
    declaration, call = launcher.declaration, Call(*frame.value("args"), **frame.value("kwargs"))
    arguments = declaration.signature.bind(call)
    frame.guard_identity("launcher")
    # Inductor would compile the kernel anew. As one op it stays the binary that was checked and timed,
    # is looked up on each call, and may have a launcher that cannot be traced.
    writes = declaration.outputs or declaration.mutates or declaration.scratch
    if launcher.code.builds_binaries and declaration.reference is not None and not writes:

        def reference(*args: Any, **kwargs: Any) -> Any:
            given = declaration.signature.bind(Call(*args, **kwargs))
            return declaration.signature.prepare(declaration.reference, given)()

        identity = declaration.name, launcher.code.digest, launcher.judge.digest
        op = torch_ops.register(identity, frame.value("kernel"), reference, call.args, call.kwargs)
        if op is not None:
            frame.append("answer", op.name, op.results, frame.leaves(op.operands))
            return
    plan = launcher.graphs.plan(arguments, declined)
    launcher.missed(plan, arguments, is_counted=not declined)
    frame.append("answer", dict(plan.choice.config))
