"""The exceptions, and the logger."""

import logging

logger = logging.getLogger("relume")


class Error(Exception):
    """Any failure of relume's. Its message gives the file, the cause and the remedy."""


class FileError(Error, OSError):
    """A file is missing, damaged, of a kind that is not supported, or cannot be written."""


class HubError(Error, OSError):
    """A download failed."""


class InputError(Error, ValueError):
    """A prompt, an array or an option does not suit the model."""


class ContextFullError(InputError):
    """A prompt or a conversation is longer than the model's context."""


class ComputeError(Error, RuntimeError):
    """The machine lacks memory, threads or the device, or the numbers overflowed."""


class ForkError(Error, RuntimeError):
    """A model was used in a forked child of the process that loaded it."""


class InternalError(Error, RuntimeError):
    """relume has a bug. The model that raised this should be loaded again."""


for _kind in Error, ContextFullError, *Error.__subclasses__():
    _kind.__module__ = "relume"


def log(note: str, is_warning: bool) -> None:
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", note)
