"""The explainers that a job runs on the server, where they are given synthetic rows only."""

from fedlens.explain.expected_gradients import expected_gradients
from fedlens.explain.grad_times_input import grad_times_input
from fedlens.explain.local_fit import lime_weights
from fedlens.explain.shapley import shapley_values


class Explainers:
    """Override a method to explain the report's examples in another way."""

    shapley = staticmethod(shapley_values)
    lime = staticmethod(lime_weights)
    expected_gradients = staticmethod(expected_gradients)
    grad_times_input = staticmethod(grad_times_input)
