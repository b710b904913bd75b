from layerlag.diagnose.base.libraries import imported

__all__ = ["imported"]
