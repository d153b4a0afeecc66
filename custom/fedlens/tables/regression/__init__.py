"""Linear, logistic and multinomial regression from sums: a job of its own, and every other job's baseline."""
