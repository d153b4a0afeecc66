"""The site's gate as an NVFLARE result filter. It must be the last of every task."""

from dataclasses import replace

from nvflare.apis.dxo import from_shareable
from nvflare.apis.filter import Filter
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable

from fedlens.federation import Update
from fedlens.federation.gate import Draft
from fedlens.flare.wire import wrap

PENDING = "fedlens.pending"
"""The private property in which the executor leaves its agent and the prepared answer."""


class GateFilter(Filter):
    """Builds the reply anew, so that nothing another filter attached to it leaves the site."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        agent, prepared = fl_ctx.get_prop(PENDING)
        fl_ctx.set_prop(PENDING, None, private=True, sticky=False)
        if isinstance(prepared, Draft) and isinstance(prepared.answer, Update):
            try:
                prepared = replace(prepared, answer=replace(prepared.answer, values=from_shareable(shareable).data))
            except Exception as error:
                return wrap(agent.failure(error, prepared.step.name))
        return wrap(agent.release(prepared))
