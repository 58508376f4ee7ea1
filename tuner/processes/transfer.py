"""Carries a call's real arguments to the runner. On a GPU, the tensors never leave the device.

Their memory is copied into one buffer, which the runner maps by CUDA IPC, copies, and unmaps before it runs a
config. So no config can reach the memory of the job's process.
"""

import contextlib
from typing import Any

import numpy as np
import torch

from veritune.tuner.checking.copies import Storage, bytes_of, storage_from
from veritune.tuner.declare.call import Arguments
from veritune.tuner.processes import pickling
from veritune.tuner.scope.devices import free_memory

# The buffer is one more copy of the arguments. If it would take more of the free memory, the host holds it.
_MOST_OF_THE_FREE_MEMORY = 1 / 8


class PackedArguments:
    """A snapshot of a call's arguments. It can be sent to any number of children."""

    def __init__(self, arguments: Arguments) -> None:
        storages: list[Storage] = []
        self._pickle = pickling.pack(arguments, gpu_storages=storages)
        self._layout = [(each.nbytes(), each.device, each.data_ptr() % 16) for each in storages]
        self._shared: torch.Tensor | None = None
        self._handle: tuple[Any, ...] | None = None
        self._on_host: list[np.ndarray] = []
        devices, size = {each.device for each in storages}, sum(each.nbytes() for each in storages)
        if len(devices) == 1 and 0 < size < _MOST_OF_THE_FREE_MEMORY * free_memory(*devices):
            # Not every driver and allocator can share memory.
            with contextlib.suppress(RuntimeError):
                self._share(storages)
        if not self.is_shared:
            self._on_host = [bytes_of(each).cpu().numpy() for each in storages]

    @property
    def is_shared(self) -> bool:
        return self._handle is not None

    def move_to_host(self) -> None:
        """Stops sharing the GPU's memory, for a child that cannot map it."""
        assert self._shared is not None
        self._on_host = [part.cpu().numpy() for part in self._parts_of(self._shared)]
        self._shared = self._handle = None

    def discard(self) -> None:
        """Frees the tensors' memory. It cannot be sent again."""
        self._shared, self._handle, self._on_host = None, None, []

    def receive(self) -> None:
        """In a child, copies the tensors' memory to the device. It raises if that cannot be mapped."""
        if self._handle is None:
            parts = [torch.from_numpy(part) for part in self._on_host]
        else:
            parts = self._parts_of(bytes_of(Storage._new_shared_cuda(*self._handle)))
        self._storages = [
            storage_from(part, device, misalignment)
            for part, (_, device, misalignment) in zip(parts, self._layout, strict=True)
        ]
        self._on_host = []

    def unpack(self) -> Arguments:
        return pickling.unpack(self._pickle, self._storages)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}

    def _share(self, storages: list[Storage]) -> None:
        size, device = sum(each.nbytes() for each in storages), storages[0].device
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        for part, storage in zip(self._parts_of(buffer), storages, strict=True):
            part.copy_(bytes_of(storage))
        torch.cuda.synchronize(device)
        *memory, counter, slot, _, _ = buffer.untyped_storage()._share_cuda_()
        # Torch would keep the buffer until one child has let go of it, which a killed child never does. Here
        # it lives as long as this object, so the count is released now, and children get no counter or event.
        Storage._release_ipc_counter_cuda(counter, slot)
        self._shared, self._handle = buffer, (*memory, b"", 0, b"", False)

    def _parts_of(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return list(buffer.split([size for size, _, _ in self._layout]))
