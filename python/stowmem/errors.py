"""What stowmem raises. Most are also the built-in exception that one would look for."""

__all__ = [
    "Error",
    "Forked",
    "InstallError",
    "InvalidArgument",
    "OutOfMemory",
    "Pinned",
    "SystemFailure",
    "TimedOut",
    "Unsupported",
    "WouldBlock",
]


class Error(Exception):
    """The base of the others."""


class SystemFailure(Error, OSError):
    """A call on a file, the system or the driver failed."""


class OutOfMemory(Error, MemoryError):
    """A limit, a budget or a full device refused. The message names it, with the figures."""


class InvalidArgument(Error, ValueError):
    """An argument or a setting makes no sense."""


class Pinned(Error, BufferError):
    """A pin or an export of the buffer forbids the call."""


class WouldBlock(Error):
    """The request was never to block, and only a wait could serve it."""


class TimedOut(Error, TimeoutError):
    """A wait passed its timeout."""


class Unsupported(Error, NotImplementedError):
    """The device lacks what the call needs."""


class Forked(Error, RuntimeError):
    """The object was made before a fork, and is the parent's."""


class InstallError(Error, RuntimeError):
    """stowmem can't be put under a framework. The message says what to do."""
