"""Networks, federated training and metrics."""
