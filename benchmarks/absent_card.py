"""A stand-in for Triton's driver, under which kernels are specialised, compiled and dispatched as on a GPU."""

from triton.backends.compiler import GPUTarget

#: The most shared memory that a program may have, in KiB, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class AbsentCard:
    """Its launches do nothing. Triton keeps kernels and limits by device, so each card is its own device."""

    def __init__(self, card):
        self.card, self.utils = card, self

    def get_current_device(self):
        return self.card

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[device] * 1024}

    def load_binary(self, name, cubin, shared, device):
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *args: None
