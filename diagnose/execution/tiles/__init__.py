"""Tiles: the parts into which one large layer is split."""
