"""What shows how good a model and its explanations are: scores, the audit and importance."""
