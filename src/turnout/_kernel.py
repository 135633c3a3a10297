from turnout.dsl.definition import Definition
from turnout.dsl.schedule import Schedule
class Kernel:
    def __init__(self, d): self._definition = d
def kernel(function=None, *, schedule=Schedule()):
    return Kernel(Definition(function, schedule)) if function else lambda f: Kernel(Definition(f, schedule))
