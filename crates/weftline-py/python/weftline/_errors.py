"""The exceptions. Each is also the built-in one that a socket would raise, where there is one."""

from ._native import Envelope, Peer


class Error(Exception):
    """Any failure of Weftline's."""

    def __reduce__(self) -> tuple[type["Error"], tuple[object, ...]]:
        # Peers and envelopes mean nothing in the process that a pool sends this to.
        return type(self), self.args


class InvalidError(Error, ValueError):
    """An argument or a setting is wrong, or passes a limit."""


class TimedOutError(Error, TimeoutError):
    """The time ran out, and the operation was cancelled."""


class CancelledError(Error):
    """The handle's `cancel()` has ended its operation."""


class ClosedError(Error):
    """The endpoint, listener, stream or server has been closed."""


class PeerFailedError(Error, ConnectionResetError):
    """The peer died, closed its endpoint, or cannot be reached. Other peers are unharmed."""

    peer: Peer


class RefusedError(Error):
    """The peer would not, or could no longer, do its part: a bad key, range or right, for one."""

    peer: Peer


class TruncatedError(Error):
    """The message was longer than the buffer, which holds its start. The rest is dropped."""

    envelope: Envelope


class TooLongError(Error):
    """The message is longer than `max_len`. It still waits."""

    envelope: Envelope


class ConnectError(Error, ConnectionRefusedError):
    """Nothing listens or serves there, or it did not let us in."""


class OverloadedError(Error, ConnectionRefusedError):
    """The listener or the server has as many streams or requests waiting as it may."""


class CallFailedError(Error):
    """The server failed the call, or dropped it unanswered."""


class WithdrawnError(Error):
    """The other side gave up a call before its body had been read."""


class StreamClosedError(Error, BrokenPipeError):
    """The stream can carry no more in this direction."""


class GroupError(Error):
    """A group could not be joined, or one of its collectives has failed, and so will all that follow."""

    ranks: list[int]


class MismatchError(GroupError):
    """The `ranks` made calls that do not fit together."""


class RankLostError(GroupError, ConnectionResetError):
    """One of the `ranks` has died, or left."""


class RanksMissingError(GroupError, TimeoutError):
    """The `ranks` did not arrive in time."""


class DeviceError(Error):
    """GPU memory could not be used."""


class SystemCallError(Error, OSError):
    """The operating system refused something."""
