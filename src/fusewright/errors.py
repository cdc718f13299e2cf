"""The errors that a user can cause."""


class FusewrightError(Exception):
    """The base of every error that a user can cause."""


class ModelError(FusewrightError):
    """The model cannot be read, or breaks the rules of its format."""


class UnsupportedError(FusewrightError):
    """The model is valid, but needs something that is not implemented."""


class UnsupportedSystemError(FusewrightError, ImportError):
    """The package cannot work on this operating system."""


class InputError(FusewrightError):
    """An argument, or a tensor given to a program, is wrong."""


class DeviceError(FusewrightError):
    """The device is missing, or cannot do what was asked."""


class KernelError(FusewrightError):
    """A kernel breaks a rule of the kernel language, or the simulator caught it in a fault."""
