"""Model inputs."""
