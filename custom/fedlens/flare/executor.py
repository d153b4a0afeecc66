"""The site's executor: it hands each message to the site's agent, and its answer to the filters."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow
from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from fedlens import devices, hardware
from fedlens.errors import Refusal
from fedlens.federation import Update
from fedlens.federation.agent import Agent
from fedlens.federation.gate import Draft, Message
from fedlens.federation.site_config import CONFIG_FILE, SiteConfig, read_site_config, simulated_policy
from fedlens.flare.gate import PENDING, GateFilter
from fedlens.flare.gpus import allotted
from fedlens.flare.internals import configured_filters, tidy_after_messages
from fedlens.flare.wire import NETWORK_ID, PING_TOPIC, READY, unwrap, wrap
from fedlens.methods import DEMOS


class SiteExecutor(Executor):
    def __init__(self) -> None:
        super().__init__()
        self._agent: Agent
        # With one thread and one allocator, a step reuses what the last one freed. NVFLARE calls on many threads.
        self._worker = ThreadPoolExecutor(1, "fedlens")
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type != EventType.START_RUN:
            return
        tidy_after_messages()
        name = fl_ctx.get_identity_name()
        workspace = fl_ctx.get_workspace()
        engine = fl_ctx.get_engine()
        simulated = bool(fl_ctx.get_prop(FLContextKey.SIMULATE_MODE))
        local = Path(workspace.get_site_config_dir())
        state = Path(workspace.get_root_dir()) / "fedlens"
        config = partial(_config, local, name, state, simulated, allotted(fl_ctx))
        demos = DEMOS if simulated else {}
        self._agent = Agent(name, config, state, demos, engine.get_component(NETWORK_ID))
        # Answered on another thread, so a site that is busy with a long step still shows that it lives.
        engine.register_aux_message_handler(PING_TOPIC, lambda topic, request, fl_ctx: make_reply(ReturnCode.OK))

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        chain = configured_filters(fl_ctx, "task_result_filters").get(task_name + FilterKey.DELIMITER + FilterKey.OUT)
        prepared: Draft | Message = {}
        try:
            if not chain or type(chain[-1]) is not GateFilter:
                raise Refusal("no_gate")
            if task_name != READY:
                prepared = self._worker.submit(self._agent.prepare, unwrap(shareable)).result()
        except Exception as error:
            prepared = self._agent.failure(error, task_name)
        fl_ctx.set_prop(PENDING, (self._agent, prepared), private=True, sticky=False)
        if not isinstance(prepared, Draft):
            return wrap(prepared)
        if isinstance(prepared.answer, Update):
            meta = {MetaKey.NUM_STEPS_CURRENT_ROUND: prepared.answer.local_steps}
            return DXO(DataKind.WEIGHT_DIFF, dict(prepared.answer.values), meta).to_shareable()
        return Shareable()


def _choose_device(own: str, allotted: bool, memory: float | None, *, simulated: bool) -> None:
    """A provisioned site's GPU is used only if NVFLARE has allotted it, or the site's own config names it."""
    if allotted and own == "cpu":
        raise Refusal("no_gpu", detail="The job asks for a GPU, and this site's config has the device cpu.")
    if allotted:
        devices.choose("cuda", memory)
    else:
        devices.choose("cpu" if own == "auto" and not simulated else own)
    logging.getLogger("fedlens").info("This site computes on %s.", devices.in_words())


def _config(local: Path, name: str, state: Path, simulated: bool, gpu: tuple[bool, float | None]) -> SiteConfig:
    """The simulator gives all sites the same local/ folder, so there fedlens.NAME.json comes first."""
    own = local / f"fedlens.{name}.json"
    path = own if simulated and own.exists() else local / CONFIG_FILE
    config = read_site_config(path) if path.exists() else SiteConfig(state=state)
    if config.threads:
        hardware.limit_threads(config.threads)
    _choose_device(config.device, *gpu, simulated=simulated)
    return config.model_copy(update={"policy": simulated_policy(config.policy)}) if simulated else config
