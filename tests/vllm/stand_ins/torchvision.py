"""A stand-in for torchvision that can be imported, and raises if anything in it is called.

vLLM imports the image processors of Gemma 3 and Qwen3.5 even to serve text alone, and they import torchvision. The
official vLLM installs that, but PyPI's torchvision does not load beside a CPU build of torch.
"""

import sys
from types import ModuleType

__version__ = "0.28.0"  # `transformers` compares it


class _Absent(type):
    """Each name is a class, since importers use some as dictionary keys and in unions of types."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"{cls.__name__} was called, and only a stand-in for torchvision is here")


for _part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
    _module = sys.modules.setdefault(__name__ + _part, ModuleType(__name__ + _part))
    _module.__path__ = []
    _module.__getattr__ = _Absent(_module.__name__, (), {}).__getattr__
