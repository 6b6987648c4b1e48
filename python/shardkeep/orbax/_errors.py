"""Errors that are both Shardkeep's and of the type that Orbax raises for the same cause."""

from shardkeep._errors import AlreadyExistsError, MismatchError, UnsupportedError


class DestinationExistsError(AlreadyExistsError, ValueError):
    """The path of a save is taken."""


class UnsupportedValueError(UnsupportedError, ValueError):
    """A leaf or a key cannot be stored."""


class NodeTypeError(MismatchError, TypeError):
    """A target has another kind of node than the checkpoint has in that place."""


def translated(error: BaseException) -> BaseException:
    """The error of a save as Orbax's callers expect it, or else `error` itself."""
    if type(error) is AlreadyExistsError:
        return DestinationExistsError(*error.args)
    if type(error) is UnsupportedError:
        return UnsupportedValueError(*error.args)
    return error
