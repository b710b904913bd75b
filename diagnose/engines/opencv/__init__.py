"""The dnn module of OpenCV."""
