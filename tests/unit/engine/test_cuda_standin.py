"""The stand-in must fail where a GPU would, or the tests that use it show nothing."""

import pytest
import torch

from tests.cuda_standin.counted import CountedDevice
from tests.cuda_standin.events import Event
from tests.cuda_standin.graphs import Graph, capture, launch


def captured(body):
    device = CountedDevice()
    graph = Graph(device)
    with capture(graph):
        output = body()
    return graph, output, device


def test_a_replay_reads_the_buffers_and_values_of_its_capture_and_runs_no_python():
    state = {"buffer": torch.ones(2), "factor": 2, "calls": 0}
    buffer = state["buffer"]

    def body():
        state["calls"] += 1
        return (state["buffer"] * state["factor"])[1:] + 1

    graph, output, _ = captured(body)
    buffer.fill_(5)
    state.update(buffer=torch.zeros(2), factor=100)
    graph.replay()
    assert (output.tolist(), state["calls"]) == ([11.0], 1)


def test_capture_changes_no_memory_and_each_replay_does():
    counter = torch.zeros(1)
    graph, _, _ = captured(lambda: (counter.add_(1), launch(torch.Tensor.mul_, counter, 2)))
    assert counter.item() == 0
    graph.replay()
    graph.replay()
    assert counter.item() == 6


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.tolist(),
        lambda x: int(x.sum()),
        lambda x: x[x > 0],
        lambda x: torch.tensor([1, 2]),
        lambda x: torch.tensor(1, device=x.device),
        lambda x: Event(CountedDevice()).synchronize(),
    ],
)
def test_a_wait_inside_a_graph_is_an_error(wait):
    values = torch.ones(2)
    with pytest.raises(RuntimeError, match="not permitted"):
        captured(lambda: wait(values))


def test_a_host_scalar_may_enter_a_graph():
    values = torch.zeros(2)
    graph, output, _ = captured(lambda: torch.minimum(values, torch.tensor(3)))
    values.copy_(torch.tensor([2, 5]))
    graph.replay()
    assert output.tolist() == [2, 3]


def test_reading_a_result_is_a_wait_unless_an_event_has_covered_it():
    values = torch.ones(2)
    graph, output, device = captured(lambda: values + 1)
    with device:
        graph.replay()
        values.tolist()
        derived = output * 2
        assert device.waits == 0
        derived.tolist()
        assert device.waits == 1
        graph.replay()
        event = Event(device)
        event.record()
        assert not event.query()
        event.synchronize()
        output.tolist()
    assert (device.waits, device.replays) == (2, 2)
