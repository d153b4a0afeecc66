"""The server's controller: it gathers the job's components and runs its method over the fast route."""

import json
import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvflare.apis.analytix import AnalyticsDataType
from nvflare.apis.client import Client
from nvflare.apis.controller_spec import Task
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.apis.utils.analytix_utils import create_analytic_dxo, send_analytic_dxo

from fedlens import devices
from fedlens.errors import FedlensError, SiteFailure, SitesLost
from fedlens.federation import Federation
from fedlens.federation.federation import FederationSettings
from fedlens.federation.transcript import Transcript
from fedlens.files import append_line
from fedlens.flare.aggregator import ComponentRule
from fedlens.flare.internals import make_sites_resident, open_mlflow_runs, tidy_after_messages
from fedlens.flare.job import EVENTS_FILE, job_inputs, read_settings
from fedlens.flare.persistor import run_folder, server_config
from fedlens.flare.roster import check_presence, expected_sites
from fedlens.flare.transport import ABORTED, FlareTransport, reply_message
from fedlens.flare.wire import NETWORK_ID, READY
from fedlens.learning import Components
from fedlens.learning.networks import seed_own_network
from fedlens.methods import method_named
from fedlens.methods.base import Job
from fedlens.methods.running import closing_words, run_method
from fedlens.progress import Event, Progress

_log = logging.getLogger("fedlens")


class MethodController(Controller):
    """Runs the fedlens job called `job`, with the settings in the app's config/settings.json."""

    def __init__(
        self,
        job: str,
        aggregator_id: str = "aggregator",
        persistor_id: str = "persistor",
        explainer_id: str = "explainer",
    ) -> None:
        super().__init__()
        self.job, self.aggregator_id = job, aggregator_id
        self.persistor_id, self.explainer_id = persistor_id, explainer_id
        self._simulated = make_sites_resident()
        seed_own_network()  # NVFLARE makes the components next, and draws nothing from torch itself

    def start_controller(self, fl_ctx: FLContext) -> None:
        tidy_after_messages()
        open_mlflow_runs(fl_ctx)

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        pass

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        """Every failure ends in a panic: without one, NVFLARE reports the job as completed."""
        try:
            self._run(abort_signal, fl_ctx)
        except Exception as error:
            if not isinstance(error, FedlensError):
                self.log_exception(fl_ctx, "Unexpected error", fire_event=False)
            text = str(error) if isinstance(error, FedlensError) else f"The server failed: {error!r}. See its log."
            text = ABORTED if abort_signal.triggered and isinstance(error, SitesLost) else text
            self._record({"kind": "error", "text": text, "site": getattr(error, "site", None)}, fl_ctx)
            self.system_panic(text, fl_ctx)

    def _run(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        method = method_named(self.job)
        app = Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id())) / "config"
        settings = method.configured(read_settings(app))
        persistor, config = self._component(self.persistor_id, fl_ctx), server_config(fl_ctx)
        devices.choose(config.device or ("auto" if self._simulated else "cpu"))
        components = Components(
            ComponentRule(self._component(self.aggregator_id, fl_ctx), method.aggregator(settings), fl_ctx),
            self._component(self.explainer_id, fl_ctx),
            fl_ctx.get_engine().get_component(NETWORK_ID),
        )
        progress = Progress(lambda event: self._report(event, fl_ctx))
        progress.stage("Waiting for the sites")
        sites, absent = self._wait_for_sites(settings.federation, abort_signal, fl_ctx)
        progress.warn(f"Site '{site}' takes no part, which federation.min_sites allows." for site in absent)
        transport = FlareTransport(fl_ctx, abort_signal, settings.federation, self._simulated)
        journal, anew = persistor.journal(fl_ctx), config.start in ("new", "restart")
        transcript = Transcript(config.transcript, replace=anew) if config.transcript else None
        federation = Federation(transport, sites, journal, progress, settings.federation, transcript, absent)
        inputs = job_inputs(app, config.test)
        run_method(method, Job(federation, settings, components, inputs), lambda files: persistor.save(files, fl_ctx))
        for line in closing_words(persistor.folder(fl_ctx)):
            _log.info(line)
        self._record({"kind": "done"}, fl_ctx)

    def _component(self, name: str, fl_ctx: FLContext) -> Any:
        if (component := fl_ctx.get_engine().get_component(name)) is None:
            raise FedlensError(f"The server's config has no component with the id '{name}'.")
        return component

    def _wait_for_sites(
        self, settings: FederationSettings, abort_signal: Signal, fl_ctx: FLContext
    ) -> tuple[list[str], list[str]]:
        """Return the sites that are present and those that are absent.

        It sends one ordinary task. Once a site has answered that, its process is up and takes aux requests.
        """
        sites = sorted(client.name for client in fl_ctx.get_engine().get_clients())
        absent = [] if self._simulated else [site for site in expected_sites(fl_ctx) if site not in sites]
        check_presence(sites, absent, settings.min_sites)
        limit = math.ceil(2 * settings.timeout + 30 + 5 * len(sites))
        replies: dict[str, Shareable] = {}

        def received(client_task: Any, fl_ctx: FLContext) -> None:
            replies[client_task.client.name] = client_task.result

        task = Task(READY, Shareable(), timeout=limit, result_received_cb=received)
        self.broadcast_and_wait(task, fl_ctx, sites, min_responses=len(sites), abort_signal=abort_signal)
        for site, reply in sorted(replies.items()):
            if "error" in (answer := reply_message(site, reply)):
                raise SiteFailure(site, answer["error"], answer["subject"])
        silent = [site for site in sites if site not in replies]
        if silent and len(replies) < (settings.min_sites or len(sites)):
            raise SitesLost(silent, f"it did not start within {limit} s; check that it has fedlens and allows the job")
        return sorted(replies), absent + silent

    def _report(self, event: Event, fl_ctx: FLContext) -> None:
        _log.info(event["text"])
        self._record(event, fl_ctx)
        for name, value in event.get("figures", {}).items():
            figure = create_analytic_dxo(name, value, AnalyticsDataType.SCALAR, global_step=event["round"])
            with fl_ctx.get_engine().new_context() as event_ctx:
                send_analytic_dxo(self, figure, event_ctx)

    def _record(self, event: Event, fl_ctx: FLContext) -> None:
        with suppress(OSError):  # on a full disk, the journal's own error says more
            append_line(run_folder(fl_ctx) / EVENTS_FILE, json.dumps(event))
