"""The server-side explainer component."""

from nvflare.apis.fl_component import FLComponent

from fedlens.explain.explainers import Explainers


class ServerExplainer(FLComponent, Explainers):
    """A subclass, or any component with the methods of `Explainers`, can take its place."""
