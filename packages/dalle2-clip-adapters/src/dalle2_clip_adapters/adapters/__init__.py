"""Other libraries' models behind the CLIP protocol, one file per library."""
