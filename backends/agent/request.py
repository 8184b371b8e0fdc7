"""What an operation sees of the agent that runs it."""

import threading
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, TypeVar

if TYPE_CHECKING:
    from .serve import Agent

T = TypeVar("T")
Operation = TypeVar("Operation", bound=Callable[..., Any])


class Refusal(Exception):
    """An expected failure. Its text is shown to the user as it is."""


class Reply(NamedTuple):
    """A result with raw bytes beside it."""

    result: Any
    blob: bytes


def operation(function: Operation) -> Operation:
    """Let the console call `function(request, **arguments)` as "module.function". Each call has its own thread."""
    vars(function)["is_operation"] = True
    return function


class Request:
    def __init__(self, agent: "Agent", request_id: int, blob: bytes) -> None:
        self.agent = agent
        self.blob = blob
        # Set when the console stops waiting or disconnects. An operation that lasts must watch it.
        self.cancelled = threading.Event()
        self.thread: "threading.Thread | None" = None
        self._id = request_id

    def emit(self, event: Any, blob: bytes = b"") -> None:
        """Send one item of a stream."""
        self.agent.send({"id": self._id, "event": event}, blob)

    def shared(self, make: "Callable[[Agent], T]") -> T:
        """The agent's one `make(agent)`. If it has a `close` method, that is called when the agent ends."""
        return self.agent.shared(make)
