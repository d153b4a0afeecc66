"""Telling a slow site from a dead one, on a clock of the test's own."""

import heapq
import itertools
import queue
from types import SimpleNamespace

import pytest
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply

from fedlens.errors import SitesLost
from fedlens.federation.federation import FederationSettings
from fedlens.flare import transport
from fedlens.flare.wire import PING_TOPIC, wrap

SITES = [f"site-{number}" for number in range(20)]


class Network(transport.FlareTransport):
    """A step takes 100 s. `delay` gives a ping's seconds, from its number and the pings that are under way."""

    def __init__(self, monkeypatch, delay):
        context = SimpleNamespace(get_engine=lambda: None)
        super().__init__(context, SimpleNamespace(triggered=False), FederationSettings(), simulated=True)
        self.now, self.delay, self.coming, self.numbers = 0.0, delay, [], itertools.count()
        monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(transport, "queue", SimpleNamespace(SimpleQueue=lambda: self, Empty=queue.Empty))

    def _filtered(self, kind, direction, task, shareable):
        return shareable

    def _send(self, site, topic, request, timeout, arrivals):
        number, seconds, reply = next(self.numbers), 100, wrap({})
        if topic == PING_TOPIC:
            seconds = self.delay(number, sum(one[3] == PING_TOPIC for one in self.coming))
            reply = make_reply(ReturnCode.OK if seconds < timeout else ReturnCode.TIMEOUT)
        heapq.heappush(self.coming, (self.now + min(seconds, timeout), number, site, topic, reply))

    def get(self, timeout):
        if self.coming[0][0] > self.now + timeout:
            self.now += timeout
            raise queue.Empty
        self.now, _, *arrival = heapq.heappop(self.coming)
        return arrival


def test_pings_do_not_pile_up_on_a_busy_machine(monkeypatch):
    network = Network(monkeypatch, lambda number, under_way: 1 + 0.2 * under_way)
    assert sorted(network.exchange(SITES, {})) == sorted(SITES)


def test_a_site_that_misses_one_ping_is_not_lost(monkeypatch):
    network = Network(monkeypatch, lambda number, under_way: 1000 if number == 3 else 0.1)
    assert network.exchange(["north"], {}) == {"north": {}}


def test_a_silent_site_is_lost_after_the_timeout(monkeypatch):
    network = Network(monkeypatch, lambda number, under_way: 1000)
    with pytest.raises(SitesLost, match="no sign of life for 30 s"):
        network.exchange(["north"], {})
    assert network.now == pytest.approx(30, abs=0.5)
