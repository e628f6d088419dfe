"""The one exception that is meant for the person who started Sluice."""


class SluiceError(Exception):
    """A problem that the user can fix. The CLI prints the message alone, with no traceback."""
