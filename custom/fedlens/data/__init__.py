"""From a site's file to the network's inputs."""
