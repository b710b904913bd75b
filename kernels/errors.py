"""The one error that users see."""


class LayerlagError(Exception):
    """layerlag could not run. The message names the file or flag, the cause and the next step."""
