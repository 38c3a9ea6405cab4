from .check import pack as pack
