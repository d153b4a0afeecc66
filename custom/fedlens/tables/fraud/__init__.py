"""What the fraud job adds: resampled training, a threshold and LIME."""
