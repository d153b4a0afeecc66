"""Telling a slow site from a dead one, on a clock of the test's own."""

import heapq
import itertools
import queue
import random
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
    """A step takes 100 seconds, and `delay(network, site)` gives a ping's. None means that it fails at once."""

    def __init__(self, monkeypatch, delay, *, simulated=True):
        context = SimpleNamespace(get_engine=lambda: None)
        super().__init__(context, SimpleNamespace(triggered=False), FederationSettings(), simulated)
        self.delay = delay
        self.now, self.coming, self.numbers, self.last_ping = 0.0, [], itertools.count(), {}
        monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(transport, "queue", SimpleNamespace(SimpleQueue=lambda: self, Empty=queue.Empty))

    def _filtered(self, kind, direction, task, shareable):
        return shareable

    def _send(self, site, topic, request, timeout, arrivals):
        seconds, reply = 100, wrap({})
        if topic == PING_TOPIC:
            self.last_ping[site] = self.now
            if (seconds := self.delay(self, site)) is None:
                seconds, reply = 0, make_reply(ReturnCode.COMMUNICATION_ERROR)
            else:
                reply = make_reply(ReturnCode.OK if seconds < timeout else ReturnCode.TIMEOUT)
        heapq.heappush(self.coming, (self.now + min(seconds, timeout), next(self.numbers), site, topic, reply))

    def pings_under_way(self):
        return sum(one[3] == PING_TOPIC for one in self.coming)

    def empty(self):
        return self.coming[0][0] > self.now

    def get(self, timeout):
        if self.coming[0][0] > self.now + timeout:
            self.now += timeout
            raise queue.Empty
        self.now, _, *arrival = heapq.heappop(self.coming)
        return arrival


def test_pings_do_not_pile_up_on_a_busy_machine(monkeypatch):
    network = Network(monkeypatch, lambda network, site: 1 + 0.2 * network.pings_under_way())
    assert sorted(network.exchange(SITES, {})) == sorted(SITES)


def test_a_site_that_misses_one_ping_is_not_lost(monkeypatch):
    network = Network(monkeypatch, lambda network, site: 1000 if network.now < 1.5 else 0.1)
    assert network.exchange(["north"], {}) == {"north": {}}


def test_a_provisioned_site_may_be_unreachable_for_nearly_the_timeout(monkeypatch):
    network = Network(monkeypatch, lambda network, site: None if network.now < 28 else 0.1, simulated=False)
    assert network.exchange(["north"], {}) == {"north": {}}


def test_a_silent_site_is_given_up_after_the_timeout_while_many_others_answer(monkeypatch):
    rng = random.Random(0)
    network = Network(monkeypatch, lambda network, site: 1000 if site == "north" else rng.random())
    with pytest.raises(SitesLost, match="'north': it gave no sign of life for 30 s"):
        network.exchange(["north", *(f"site-{number}" for number in range(100))], {})
    assert 20 < network.last_ping["north"] < 30.5
