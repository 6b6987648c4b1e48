"""Shares of each device's memory, among the saves of a process."""

import weakref
from typing import Any


class Claim:
    """Bytes that are taken for as long as this object lives."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Claims:
    """It has no lock, which a signal handler that saves could find held."""

    def __init__(self) -> None:
        self._devices: dict[weakref.ref[Claim], Any] = {}

    def take(self, device: Any, wanted: int, total: int) -> Claim:
        """Up to `wanted` of the bytes that other claims have left of `total`."""
        claim = Claim(wanted)
        # It is listed first, so two threads that claim at once both get less, and never more.
        self._devices[weakref.ref(claim, self._devices.pop)] = device
        others = self.taken(device) - wanted
        claim.nbytes = max(0, min(wanted, total - others))
        return claim

    def taken(self, device: Any) -> int:
        claims = (key() for key, owner in self._devices.copy().items() if owner == device)
        return sum(claim.nbytes for claim in claims if claim is not None)
