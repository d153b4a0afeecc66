"""The server-side explainer component. It is given synthetic rows only."""

from nvflare.apis.fl_component import FLComponent

from fedlens.explain.shapley import shapley_values


class ServerExplainer(FLComponent):
    """Any component that can be called as `fedlens.explain.shapley.Explainer` can take its place."""

    __call__ = staticmethod(shapley_values)
