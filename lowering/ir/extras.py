"""What a launch takes for speed alone, though its schedule did not ask for it, and gives up rather than be refused."""

from enum import Enum


class Extra(Enum):
    """The first is given up first."""

    SLOTS = "slots in shared memory for loads that no matmul reads, and that the schedule does not name"
    STAGING = "shared memory through which stores leave"
