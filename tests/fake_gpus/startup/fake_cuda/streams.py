"""Streams and events. CPU work is done by the time a call returns, so they order nothing and only open contexts."""

import time

import torch

from . import cards


def _card_at(device):
    return cards.get(None if device is None else torch.cuda._get_device_index(device, optional=True))


class DefaultStream:
    """Every card has one from the start: asking for it opens no context."""

    def __init__(self, device=None):
        self.card = _card_at(device)
        self.device, self.device_index = self.card.device, self.card.ordinal
        self.guards = []

    def __enter__(self):
        self.guards.append(torch.cuda.device(self.device))
        self.guards[-1].__enter__()
        return self

    def __exit__(self, *raised):
        return self.guards.pop().__exit__(*raised)

    def record_event(self, event=None):
        marker = Event() if event is None else event
        marker.record(self)
        return marker

    def synchronize(self):
        self.card.open("synchronize")

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def query(self):
        return True

    def is_capturing(self):
        return False


class Stream(DefaultStream):
    def __init__(self, device=None, priority=0):
        super().__init__(device)
        self.card.open("Stream")


class Event:
    def __init__(self, *flags, **named_flags):
        self.recorded_ms = None

    def record(self, stream=None):
        (stream or DefaultStream()).card.open("Event")
        self.recorded_ms = time.monotonic() * 1e3

    def elapsed_time(self, end_event):
        return end_event.recorded_ms - self.recorded_ms

    def query(self):
        return True

    def synchronize(self):
        pass

    def wait(self, stream=None):
        pass


def _current(device=None):
    return DefaultStream(device)


def _switch_to(stream):
    if stream is not None:
        torch.cuda.set_device(stream.device)


def patch():
    vars(torch.cuda).update(
        Stream=Stream, Event=Event, current_stream=_current, default_stream=_current, set_stream=_switch_to
    )
    torch._C._accelerator_getStream = _current
    torch.nn.parallel._functions._get_stream = Stream  # DDP copies its inputs on a side stream
    torch.Tensor.record_stream = lambda tensor, stream: None
