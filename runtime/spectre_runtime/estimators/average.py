"""A moving average that is exact over its first samples."""


class Average:
    def __init__(self, span: int) -> None:
        self._span = span
        self._samples = 0.0
        self.value: float | None = None

    def add(self, sample: float, weight: float = 1.0) -> None:
        self._samples = min(self._samples + weight, max(self._span, weight))
        previous = self.value or 0.0
        self.value = previous + (sample - previous) * weight / self._samples

    def restart(self) -> None:
        """The value stands until the next sample, which replaces it."""
        self._samples = 0.0

    def get(self, default: float) -> float:
        return default if self.value is None else self.value

    @property
    def milliseconds(self) -> float | None:
        """For an average of seconds."""
        return None if self.value is None else self.value * 1e3
