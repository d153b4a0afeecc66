"""Site policy, masks, noise and the budget ledger."""
