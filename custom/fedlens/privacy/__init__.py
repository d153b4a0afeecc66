"""Site policy, masks, mechanisms, the budget and its ledger."""
