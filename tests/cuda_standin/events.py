"""CUDA events on a stand-in device, which has one stream."""

from tests.cuda_standin.graphs import refuse_during_capture


class Event:
    def __init__(self, device, **_):
        self._device = device
        self._mark = None

    def record(self, stream=None):
        self._mark = self._device.mark()

    def wait(self, stream=None):
        """Orders streams, and never holds the host up."""

    def query(self):
        return self._mark is None or self._device.has_reached(self._mark)

    def synchronize(self):
        refuse_during_capture("waiting for an event")
        if not self.query():
            self._device.wait_for(self._mark)

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("both events must be completed before their time is read")
        return (later._mark.time - self._mark.time) * 1e3
