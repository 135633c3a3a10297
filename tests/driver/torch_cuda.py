"""As much of torch.cuda as Turnout, its GPU tests and its benchmark use, over the driver's model."""

import contextlib
import functools
import threading
from types import SimpleNamespace

import torch
from driver import model

FACTORIES = ("arange", "empty", "ones", "randn", "zeros")
LAUNCH_MS, EVENT_MS = 9.0, 1.0  # The clock counts calls. Nothing here measures time.


class CurrentStreams(threading.local):
    def __init__(self):
        self.handles = {}  # by the card's index; the default stream is 0


class TorchCuda:
    """Work runs at once, unless it is captured. A graph replays launches and `torch.zeros`, and no other operation."""

    def __init__(self, driver):
        self.driver = driver
        self.streams = CurrentStreams()
        self.types = [self.tensor_type(card) for card in driver.cards]
        self.pool = None  # keeps what is allocated during a capture
        self.events = 0

    def install(self, patch):
        self.driver.contexts.stack.append(self.driver.cards[0])  # as after torch's first use of a card
        for name in FACTORIES:
            patch.setattr(torch, name, functools.partial(self.make, name, getattr(torch, name)))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", self.raw_stream, raising=False)
        replacements = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: len(self.driver.cards),
            "current_device": lambda: self.driver.current().index,
            "get_device_properties": self.properties,
            "synchronize": lambda device=None: None,
            "_sleep": lambda cycles: None,
            "Stream": self.new_stream,
            "stream": self.using,
            "Event": self.new_event,
            "CUDAGraph": Graph,
            "graph": self.capturing,
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)

    def tensor_type(self, card):
        class OnCard(torch.Tensor):
            """Host memory that says it is on the card, as does whatever is computed from it."""

            device = torch.device("cuda", card.index)

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                result = super().__torch_function__(function, types, args, kwargs)
                return self.allocated(card, result) if isinstance(result, cls) else result

        return OnCard

    def allocated(self, card, tensor):
        card.memory.add(tensor.untyped_storage())
        if self.pool is not None:
            self.pool.append(tensor)
        return tensor

    def make(self, name, factory, *args, device=None, **keywords):
        if device is None or torch.device(device).type != "cuda":
            return factory(*args, device=device, **keywords)
        index = torch.device(device).index or 0
        tensor = self.allocated(self.driver.cards[index], factory(*args, **keywords).as_subclass(self.types[index]))
        stream = self.driver.objects.get(self.raw_stream(index))
        if name == "zeros" and stream and stream.capture is not None:
            stream.capture.append(tensor.fill_(1).zero_)
        return tensor

    def properties(self, device=0):
        simulator = self.driver.cards[getattr(device, "index", device)].simulator
        major, minor = divmod(simulator.capability, 10)
        name = "a stand-in, whose times are made up"
        return SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=simulator.multiprocessors)

    def raw_stream(self, index):
        return self.streams.handles.get(index, 0)

    def new_stream(self, device=0):
        return SimpleNamespace(cuda_stream=self.driver.handle(model.Stream(self.driver.cards[device])))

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
        stream = stream or self.new_stream()
        captured = self.driver.objects[stream.cuda_stream]
        captured.capture, self.pool = graph.nodes, graph.pool
        try:
            with self.using(stream):
                yield
        finally:
            captured.capture = self.pool = None

    def new_event(self, enable_timing):
        def record():
            self.events += 1
            event.time = LAUNCH_MS * len(self.driver.launches) + EVENT_MS * self.events

        event = SimpleNamespace(record=record, elapsed_time=lambda later: later.time - event.time)
        return event


class Graph:
    def __init__(self):
        self.nodes, self.pool = [], []

    def replay(self):
        for node in self.nodes:
            node()
