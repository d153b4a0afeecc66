"""What the kinds of data share in training: models as values, FedAvg, optimisers, clipping and resampling."""
