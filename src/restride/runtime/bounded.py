"""A cache of bounded size."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from restride.runtime.locks import Lock

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Forgets the oldest entries once their weights pass `capacity`. A look-up is one dict access, with no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: dict[Hashable, Value] = {}
        self._weights: dict[Hashable, int] = {}
        self._weight = 0
        self._lock = Lock()
        self.get = self._values.get

    def __len__(self) -> int:
        return len(self._values)

    def put(self, key: Hashable, value: Value, weight: int = 1) -> None:
        with self._lock:
            self._weight += weight - self._weights.get(key, 0)
            self._values[key], self._weights[key] = value, weight
            while self._weight > self.capacity and len(self._values) > 1:
                oldest = next(iter(self._values))
                del self._values[oldest]
                self._weight -= self._weights.pop(oldest)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._weights.clear()
            self._weight = 0
