"""Numbered pages, or slots of recurrent state, that sequences hold, share and leave behind."""

from collections import OrderedDict


class Pool:
    """Numbers run from 1, since 0 takes whatever the padding rows of a batch write.

    What was published under a key can be found until its place is needed, the oldest going first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, 0, -1))
        self._holders = [0] * (size + 1)
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._numbers: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def take(self) -> int:
        if not self._free:
            self.withdraw(self._keys[next(iter(self._evictable))])
        return self.hold(self._free.pop())

    def hold(self, number: int) -> int:
        self._holders[number] += 1
        self._evictable.pop(number, None)
        return number

    def release(self, number: int) -> None:
        self._holders[number] -= 1
        if self._holders[number]:
            return
        if number in self._keys:
            self._evictable[number] = None
        else:
            self._free.append(number)

    def find(self, key: bytes) -> int:
        """0 if it is not here."""
        return self._numbers.get(key, 0)

    def publish(self, number: int, key: bytes) -> None:
        """From now on nobody may write to it."""
        if key not in self._numbers:
            self._numbers[key], self._keys[number] = number, key

    def withdraw(self, key: bytes) -> None:
        if number := self._numbers.pop(key, 0):
            del self._keys[number]
            if not self._holders[number]:
                del self._evictable[number]
                self._free.append(number)

    def is_writable(self, number: int) -> bool:
        """For one who holds it."""
        return self._holders[number] == 1 and number not in self._keys
