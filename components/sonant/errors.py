"""The exception for errors that the user can fix."""


class SonantError(Exception):
    """The message names the record, the value and the remedy. The CLI prints it without a traceback."""
