"""What the user's process and its workers say to each other, in the order in which it is first said."""

from dataclasses import dataclass
from enum import IntEnum

from loratune.errors import LoratuneError
from loratune.objectives.rewards.scores import Replies


@dataclass(frozen=True)
class Connected:
    """From a worker, first of all."""

    rank: int


@dataclass(frozen=True)
class Call:
    """To a worker: first its action and job, and later, while it lends its model, a task.

    It stays pickled until the working thread takes it, so that a failure to import is reported like any other.
    """

    pickled: bytes


@dataclass(frozen=True)
class Ready:
    """From a worker that has its job and its device, and now waits for the others."""


@dataclass(frozen=True)
class Logged:
    """From rank 0: a line for the user."""

    level: int
    text: str


@dataclass(frozen=True)
class Recorded:
    """From rank 0: an event of the run, for `Caller.record`."""

    event: object


@dataclass(frozen=True)
class Scoring:
    """From rank 0: replies for `Caller.score`. It waits for an `Answer`."""

    replies: Replies


@dataclass(frozen=True)
class Lending:
    """From rank 0, between steps: it answers calls until it gets `Returned`."""


@dataclass(frozen=True)
class Answer:
    """From rank 0, what a task returned or raised. To it, what scoring did."""

    value: object = None
    error: Exception | None = None


@dataclass(frozen=True)
class Returned:
    """To rank 0: the caller has no more tasks."""


@dataclass(frozen=True)
class Stop:
    """To every worker: save and stop after this step."""

    signal_number: int


@dataclass(frozen=True)
class Finished:
    """From a worker: what its action returned."""

    result: object


class Blame(IntEnum):
    """When several workers fail, the lowest is the likeliest cause of the others."""

    OWN_ERROR = 0
    DIED = 1
    LOST_A_PEER = 2


@dataclass(frozen=True)
class Failed:
    """From a worker, or said for one that died."""

    error: LoratuneError
    blame: Blame = Blame.OWN_ERROR


ToWorker = Call | Answer | Returned | Stop
FromWorker = Connected | Ready | Logged | Recorded | Scoring | Lending | Answer | Finished | Failed
