"""The exceptions. The native module finds each by the name of its kind."""


class Error(Exception):
    """Why an operation failed, and whether it may have had an effect."""

    may_have_run: bool = False
    """False only if the call never left this library, or the peer said that it did not run."""

    bytes_moved: int = 0
    """How much of a read or write had been finished. Its pieces end in no particular order."""


class Timeout(Error, TimeoutError):
    """The operation's deadline passed."""


class Cancelled(Error):
    """The operation was cancelled, or its member was closed."""


class PeerGone(Error):
    """That incarnation of the peer has left, crashed or been replaced."""


class Unfenced(Error):
    """The operation is over, but the agent has not confirmed that its memory is free. Do not use that memory again."""


class Revoked(Error):
    """The export has been revoked, or has expired."""


class OutOfRange(Error):
    """A range overflows, leaves a buffer or an export, or overlaps another in a destination."""


class Draining(Error):
    """The peer takes no new calls."""


class Denied(Error):
    """The Transport, the pod's set-up, a handle or an export's rights do not allow this."""


class RankTaken(Error):
    """A live member holds the rank."""


class LimitExceeded(Error):
    """A size or a count is over its limit."""


class Unsupported(Error):
    """The agent, the peer or the GPU's driver cannot do this."""


class Forked(Error):
    """The member joined in the process that this one was forked from."""


class Remote(Error):
    """The peer's handler failed the request, or dropped it."""

    code: int | None = None
    """What the handler gave to Request.fail."""


for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "laneway"
