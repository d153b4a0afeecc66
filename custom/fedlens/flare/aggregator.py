"""The aggregator component. With masked sums it is given one contribution a round: the sites' total."""

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.aggregator import Aggregator
from nvflare.app_common.app_constant import AppConstants

from fedlens.arrays import Arrays
from fedlens.federation.summing import Means
from fedlens.flare.transport import means_as_shareable, means_in
from fedlens.learning import fedavg

RULE = "fedlens.rule"
"""The private property in which the controller leaves the method's own rule of aggregation."""


class TotalAggregator(Aggregator):
    """Applies the job's own rule. NVFLARE's InTimeAccumulateWeightedAggregator can stand in for FedAvg's."""

    def __init__(self) -> None:
        super().__init__()
        self._means: Means = {}

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        self._means = means_in(shareable, fedavg.BY_ROWS)
        return True

    def aggregate(self, fl_ctx: FLContext) -> Shareable:
        rule: fedavg.Aggregator = fl_ctx.get_prop(RULE)
        change = rule.change(self._means, fl_ctx.get_prop(AppConstants.CURRENT_ROUND))
        return DXO(DataKind.WEIGHT_DIFF, change).to_shareable()

    def reset(self, fl_ctx: FLContext) -> None:
        self._means = {}


class ComponentRule:
    """Lets FedAvg call any NVFLARE aggregator."""

    def __init__(self, component: Aggregator, rule: fedavg.Aggregator, fl_ctx: FLContext) -> None:
        self._component, self._fl_ctx = component, fl_ctx
        fl_ctx.set_prop(RULE, rule, private=True, sticky=False)

    def change(self, means: Means, number: int) -> Arrays:
        self._fl_ctx.set_prop(AppConstants.CURRENT_ROUND, number, private=True, sticky=True)
        total = means_as_shareable(means)
        total.set_peer_props({ReservedKey.IDENTITY_NAME: "all sites"})
        total.add_cookie(AppConstants.CONTRIBUTION_ROUND, number)
        self._component.accept(total, self._fl_ctx)
        change: Arrays = from_shareable(self._component.aggregate(self._fl_ctx)).data
        self._component.reset(self._fl_ctx)
        return change
