"""What the kinds of data share in training: models as values, FedAvg, optimisers, clipping and resampling."""

from fedlens.learning.fedavg import BY_ROWS, Components, Criterion, RowMean, Trained, TrainingSettings
from fedlens.learning.local_training import LocalTraining, drawn_rows, train_locally
from fedlens.learning.model import Model
from fedlens.learning.networks import MLP, NetworkModel, OwnNetwork, change_since, load_weights, weights_of
from fedlens.learning.updates import Effort, as_update

__all__ = ["BY_ROWS", "Components", "Criterion", "LocalTraining", "RowMean", "Trained", "TrainingSettings"]
__all__ += ["MLP", "Model", "NetworkModel", "OwnNetwork", "change_since", "load_weights", "train_locally", "weights_of"]
__all__ += ["Effort", "as_update", "drawn_rows"]
