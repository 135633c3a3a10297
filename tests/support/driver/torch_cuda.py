"""What torch.cuda shows of the driver and the card's clock: streams, events, graphs and the card's properties."""

import contextlib
import threading
from types import SimpleNamespace

import torch
from driver import model

LAUNCH_MS, EVENT_MS = 9.0, 1.0  # The clock counts calls. Nothing here measures time.
MEMORY_BYTES = 80 << 30


class CurrentStreams(threading.local):
    def __init__(self):
        self.handles = {}  # by the card's index; the default stream is 0


class TorchCuda:
    """Work runs at once, unless it is captured. A graph replays launches and `torch.zeros`, and no other operation."""

    def __init__(self, driver):
        self.driver = driver
        self.streams = CurrentStreams()
        self.events = 0

    def install(self, patch):
        self.driver.contexts.stack.append(self.driver.cards[0])  # as after torch's first use of a card
        replacements = {
            "get_device_properties": self.properties,
            "mem_get_info": lambda: (MEMORY_BYTES, MEMORY_BYTES),
            "synchronize": lambda device=None: None,
            "_sleep": lambda cycles: None,
            "Stream": self.stream_type(),
            "stream": self.using,
            "Event": self.event_type(),
            "CUDAGraph": Graph,
            "graph": self.capturing,
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)

    def properties(self, device=0):
        simulator = self.driver.cards[getattr(device, "index", device) or 0].simulator
        major, minor = divmod(simulator.capability, 10)
        name = "a stand-in, whose times are made up"
        return SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=simulator.multiprocessors)

    def raw_stream(self, index):
        return self.streams.handles.get(index, 0)

    def stream_type(self):
        driver = self.driver

        class Stream:
            def __init__(self, device=0):
                self.cuda_stream = driver.handle(model.Stream(driver.cards[device]))

        return Stream

    def event_type(self):
        clock = self

        class Event:
            def __init__(self, enable_timing):
                self.time = None

            def record(self):
                clock.events += 1
                self.time = LAUNCH_MS * len(clock.driver.launches) + EVENT_MS * clock.events

            def elapsed_time(self, later):
                return later.time - self.time

        return Event

    @contextlib.contextmanager
    def using(self, stream):
        """Unlike torch's, it leaves the current device as it is."""
        earlier, index = self.streams.handles, self.driver.objects[stream.cuda_stream].card.index
        self.streams.handles = earlier | {index: stream.cuda_stream}
        try:
            yield
        finally:
            self.streams.handles = earlier

    @contextlib.contextmanager
    def capturing(self, graph, stream=None):
        stream = stream or torch.cuda.Stream()
        captured = self.driver.objects[stream.cuda_stream]
        captured.capture = graph.nodes
        torch._C._push_on_torch_dispatch_stack(graph)
        try:
            with self.using(stream):
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            captured.capture = None


class Graph:
    def __init__(self):
        self.nodes = []
        self.pool = []  # keeps what was allocated during the capture

    def __torch_dispatch__(self, operation, types, args=(), keywords=None):
        result = operation(*args, **keywords or {})
        self.pool.append(result)
        if operation is torch.ops.aten.zeros.default:  # As on a card, they are zeros only from the first replay on.
            self.nodes.append(result.fill_(1).zero_)
        if operation is torch.ops.aten.randint.default:  # A card's generator moves on with every replay.
            self.nodes.append(lambda: result.random_(args[0]))
        return result

    def replay(self):
        for node in self.nodes:
            node()
