"""Real MXNet, for single layers and for whole MXNet models."""
