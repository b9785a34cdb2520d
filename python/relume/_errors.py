"""The exceptions, and how the library's sentences reach a Python user."""

import logging
import re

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


_KINDS: list[type[Error]] = [Error, ContextFullError, *Error.__subclasses__()]
_CLASSES = {kind.__name__: kind for kind in _KINDS}
for _kind in _KINDS:
    _kind.__module__ = "relume"

# Whole commands and quoted names stay as they are, and so does a `--` within a path.
_FLAG = re.compile(
    r"""(?:use\ )?`[^`]*`|"[^"]*"|(?<![^ (])--(?:
        set\ (?P<field>\w+)=(?P<value>[\w.]*\w)
      | (?P<choice>quantize|device|dtype|to)\ (?P<chosen>[a-z_]+\d\w*|cpu|gpu|hf)\b
      | (?P<name>[a-z][a-z0-9]*(?:-[a-z]+)*)
    )""",
    re.VERBOSE,
)
_METHODS = {f"use `relume {name}`": f"use Model.{name}" for name in ("embed", "act", "forward")}
_METHODS["use `relume run`"] = "use Model.generate"


def _as_keyword(flag: re.Match[str]) -> str:
    if flag["field"]:
        return f'overrides={{"{flag["field"]}": {flag["value"]}}}'
    if flag["choice"]:
        return f'{flag["choice"]}="{flag["chosen"]}"'
    if flag["name"]:
        return {"set": "overrides", "from": "format"}.get(flag["name"], flag["name"].replace("-", "_")) + "="
    return _METHODS.get(flag[0], flag[0])


def make(kind: str, message: str) -> Error:
    """The library names the command's flags, which here are keywords."""
    return _CLASSES[kind](_FLAG.sub(_as_keyword, message))


def log(note: str, is_warning: bool) -> None:
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", _FLAG.sub(_as_keyword, note))
