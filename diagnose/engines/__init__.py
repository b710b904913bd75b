"""Engines that run layers and whole models, and the worker processes that hold them."""
