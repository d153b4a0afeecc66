"""The recommender's data: the public catalogue and its vectors, and each site's users and interactions."""
