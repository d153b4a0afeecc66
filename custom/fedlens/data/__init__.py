"""What the kinds of data share: features, targets, the hold-out and a site's rows."""
