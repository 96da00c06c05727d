"""Which row each replica gets next."""

from collections import Counter, deque


class WorkQueue:
    """Hands out positions in the sorted rows.

    Each replica goes through a stretch of its own, so rows that share a prefix meet one cache. A replica that has run
    out takes the far half of the longest stretch, which is also how the stretch of a dead one gets done.
    """

    def __init__(self, positions: range, replicas: int) -> None:
        cuts = [len(positions) * at // replicas for at in range(replicas + 1)]
        self._stretches = [positions[cuts[at] : cuts[at + 1]] for at in range(replicas)]
        self._returned: deque[int] = deque()
        self._breaks: Counter[int] = Counter()
        self.unfinished = len(positions)

    def take(self, replica: int, trusted: bool) -> int | None:
        """A replica that keeps failing gets new rows first, so that it does not use up one row's attempts."""
        stretches = self._stretches
        if self._returned and (trusted or not any(stretches)):
            return self._returned.popleft()
        if not stretches[replica]:
            other = stretches.index(longest := max(stretches, key=len))
            stretches[other], stretches[replica] = longest[: len(longest) // 2], longest[len(longest) // 2 :]
        own = stretches[replica]
        stretches[replica] = own[1:]
        return own[0] if own else None

    def put_back(self, position: int) -> None:
        self._returned.append(position)

    def count_break(self, position: int) -> int:
        """Returns how often this row's request has now broken off."""
        self._breaks[position] += 1
        return self._breaks[position]

    def finish(self, position: int) -> None:
        self._breaks.pop(position, None)
        self.unfinished -= 1
