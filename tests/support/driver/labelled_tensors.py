"""Host tensors that say which card they are on, so that one process can stand for a machine with several."""

import functools

import torch
from driver.torch_cuda import TorchCuda

FACTORIES = ("arange", "empty", "ones", "randn", "zeros")


class LabelledTensors(TorchCuda):
    def __init__(self, driver):
        super().__init__(driver)
        self.types = [tensor_type(card) for card in driver.cards]

    def install(self, patch):
        super().install(patch)
        for name in FACTORIES:
            patch.setattr(torch, name, functools.partial(self.make, getattr(torch, name)))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", self.raw_stream, raising=False)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)

    def make(self, factory, *args, device=None, **keywords):
        if device is None or torch.device(device).type != "cuda":
            return factory(*args, device=device, **keywords)
        index = torch.device(device).index or 0
        tensor = factory(*args, **keywords).as_subclass(self.types[index])
        self.driver.cards[index].memory.add(tensor.untyped_storage())
        return tensor


def tensor_type(card):
    class OnCard(torch.Tensor):
        """Host memory that says it is on the card, as does whatever is computed from it."""

        device = torch.device("cuda", card.index)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if isinstance(result, cls):
                card.memory.add(result.untyped_storage())
            return result

    return OnCard
