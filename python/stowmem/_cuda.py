"""What the plug-ins for CUDA libraries share."""

from collections.abc import Iterable

from ._native import Device
from .errors import InvalidArgument


class Devices(dict[int, Device]):
    """Devices by ordinal. One that was not given is opened at first use, with the default settings."""

    def __init__(self, given: Iterable[Device]):
        for device in given:
            backend, _, ordinal = device.backend.partition(":")
            if backend != "cuda" or int(ordinal) in self:
                raise InvalidArgument(f"expected one device for each GPU, not {device}")
            self[int(ordinal)] = device

    def __missing__(self, ordinal: int) -> Device:
        return self.setdefault(ordinal, Device(f"cuda:{ordinal}"))
