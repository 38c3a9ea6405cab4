"""The predecessor's JSON training configs as they are written, with their keys as attributes."""
