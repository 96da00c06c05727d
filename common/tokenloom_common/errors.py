"""The error that ends a command."""


class FatalError(Exception):
    """A cause that the operator can act on. It is shown as one message, without a traceback."""


class OutOfMemoryError(FatalError):
    pass


def one_line(error: BaseException) -> str:
    """The first line of a library's error, for quoting inside a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def flat(error: BaseException) -> str:
    """The whole of a library's error, on one line."""
    return " ".join(str(error).split())
