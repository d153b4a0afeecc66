"""From a file to cells. It knows nothing of federation."""
