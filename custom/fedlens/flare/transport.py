"""The fast route: tasks pushed to resident sites as aux requests, with pings to tell the slow from the dead."""

import queue
import threading
import time
import uuid
from collections.abc import Sequence

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.apis.signal import Signal
from nvflare.apis.utils.task_utils import apply_filters

from fedlens.errors import FedlensError, SitesLost, quoted
from fedlens.federation.federation import FederationSettings
from fedlens.federation.gate import Message
from fedlens.federation.summing import Means
from fedlens.flare.internals import configured_filters
from fedlens.flare.wire import EXCHANGE, PING_TOPIC, TRAIN, unwrap, wrap

_PING_INTERVAL = 1.0  # seconds from an answer to the next ping
_PINGS_IN_TIMEOUT = 4  # to a site that answers none
_Arrivals = queue.SimpleQueue[tuple[str, str, Shareable | None]]
ABORTED = "The job was aborted. Submit it again to go on from its checkpoint."
_BY_FILTERS = {ReturnCode.TASK_DATA_FILTER_ERROR, ReturnCode.TASK_RESULT_FILTER_ERROR, ReturnCode.UNSAFE_JOB}
_UNDELIVERED = {ReturnCode.TIMEOUT, ReturnCode.COMMUNICATION_ERROR, ReturnCode.ERROR}


def means_as_shareable(means: Means) -> Shareable:
    """Return one WEIGHT_DIFF, as stock filters and aggregators expect, or a collection of them by weighting."""
    dxos = {name: DXO(DataKind.WEIGHT_DIFF, mean, {MetaKey.NUM_STEPS_CURRENT_ROUND: 1}) for name, mean in means.items()}
    return (next(iter(dxos.values())) if len(dxos) == 1 else DXO(DataKind.COLLECTION, dxos)).to_shareable()


def means_in(shareable: Shareable, sole_weighting: str) -> Means:
    dxo = from_shareable(shareable)
    dxos = dxo.data if dxo.data_kind == DataKind.COLLECTION else {sole_weighting: dxo}
    return {weighting: {name: np.asarray(value) for name, value in dxo.data.items()} for weighting, dxo in dxos.items()}


def reply_message(site: str, reply: Shareable) -> Message:
    if (code := reply.get_return_code()) in _BY_FILTERS:
        raise FedlensError(f"A filter at site '{site}' failed or refused the job ({code}). See that site's log.")
    if code == ReturnCode.TASK_ABORTED:
        raise FedlensError(ABORTED)
    if code != ReturnCode.OK:
        raise FedlensError(f"The job has ended at site '{site}' ({code}). Unless it was aborted, see that site's log.")
    return unwrap(reply)


class _Watch:
    """Which sites an exchange still waits for, and why others count as lost."""

    def __init__(self, sites: Sequence[str], settings: FederationSettings) -> None:
        self._settings, self._started = settings, time.monotonic()
        self.waiting = dict.fromkeys(sites, self._started)  # when each was last heard
        self.lost: dict[str, str] = {}
        self._next_ping = dict.fromkeys(sites, self._started + _PING_INTERVAL)

    def heard(self, site: str) -> None:
        self.waiting[site] = time.monotonic()
        self._next_ping[site] = time.monotonic() + _PING_INTERVAL

    def ping_failed(self, site: str) -> None:
        self._next_ping[site] = min(self._next_ping[site], time.monotonic() + _PING_INTERVAL)

    def due_for_ping(self) -> list[str]:
        """A slow site gets few pings. At a fixed pace they pile up on a busy machine, until none comes back in time."""
        now = time.monotonic()
        due = [site for site in self.waiting if now >= self._next_ping[site]]
        self._next_ping |= dict.fromkeys(due, now + self._settings.timeout / _PINGS_IN_TIMEOUT)
        return due

    def give_up(self, site: str, cause: str | None = None) -> None:
        overdue = time.monotonic() - self._started >= self._settings.step_timeout
        self.lost[site] = cause or ("a step took longer than federation.step_timeout" if overdue else "it has stopped")
        del self.waiting[site]

    def expire(self) -> None:
        for site, heard in list(self.waiting.items()):
            if time.monotonic() - heard > self._settings.timeout:
                self.give_up(site, f"it gave no sign of life for {self._settings.timeout:g} s (federation.timeout)")


class FlareTransport:
    def __init__(self, fl_ctx: FLContext, abort: Signal, settings: FederationSettings, simulated: bool) -> None:
        self._fl_ctx, self._engine, self._abort = fl_ctx, fl_ctx.get_engine(), abort
        self._settings, self._simulated = settings, simulated

    def exchange(self, sites: Sequence[str], message: Message) -> dict[str, Message]:
        task = TRAIN if message.get("update") else EXCHANGE
        request = self._filtered("task_data_filters", FilterKey.OUT, task, wrap(message))
        request.set_header(ReservedHeaderKey.TASK_NAME, task)
        request.set_header(ReservedHeaderKey.TASK_ID, str(uuid.uuid4()))
        arrivals: _Arrivals = queue.SimpleQueue()  # one for each exchange, so a late reply is never read
        for site in sites:
            self._send(site, ReservedTopic.DO_TASK, request, self._settings.step_timeout, arrivals)
        watch, replies = _Watch(sites, self._settings), {}
        while watch.waiting:
            if self._abort.triggered:
                raise FedlensError(f"{ABORTED} It was waiting for site {quoted(watch.waiting)}.")
            for site in watch.due_for_ping():
                self._send(site, PING_TOPIC, Shareable(), self._settings.timeout, arrivals)
            if arrivals.empty():  # or a sign of life may still be waiting to be read
                watch.expire()
            try:
                site, topic, reply = arrivals.get(timeout=0.2)
            except queue.Empty:
                continue
            if site not in watch.waiting:
                continue
            code = ReturnCode.ERROR if reply is None else reply.get_return_code()
            if reply is None or code in _UNDELIVERED:
                # One late ping proves nothing. Over a real network, a site that is unreachable may come back in time.
                if topic != PING_TOPIC or (self._simulated and code != ReturnCode.TIMEOUT):
                    watch.give_up(site)
                else:
                    watch.ping_failed(site)
            elif topic == PING_TOPIC:
                watch.heard(site)
            else:
                del watch.waiting[site]
                replies[site] = reply_message(site, reply)
                if "error" in replies[site]:
                    return replies
        if watch.lost:
            raise SitesLost(watch.lost, next(iter(watch.lost.values())))
        return replies

    def filter_means(self, means: Means) -> Means:
        filtered = self._filtered("task_result_filters", FilterKey.IN, TRAIN, means_as_shareable(means))
        return means_in(filtered, next(iter(means)))

    def _filtered(self, kind: str, direction: str, task: str, shareable: Shareable) -> Shareable:
        """Aux requests pass by the server's filters, so they are applied here: the scope's, then the job's."""
        self._fl_ctx.set_prop(FLContextKey.TASK_NAME, task, private=True, sticky=False)
        return apply_filters(kind, shareable, self._fl_ctx, configured_filters(self._fl_ctx, kind), task, direction)

    def _send(self, site: str, topic: str, request: Shareable, timeout: float, arrivals: _Arrivals) -> None:
        own = Shareable(request)
        own[ReservedHeaderKey.HEADERS] = dict(request.get(ReservedHeaderKey.HEADERS, {}))

        def send() -> None:
            with self._engine.new_context() as fl_ctx:
                replies = self._engine.send_aux_request([site], topic, own, timeout, fl_ctx, optional=True)
            arrivals.put((site, topic, (replies or {}).get(site)))

        threading.Thread(target=send, daemon=True).start()
