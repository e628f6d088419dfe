"""The mixers: for each kind, its sizes, its description of a layer and its ops."""
