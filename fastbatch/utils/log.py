"""The package's logger. At debug level it says which path was chosen, and why a faster one was given up."""

import logging

logger = logging.getLogger("fastbatch")


class LogOnce:
    """Logs a message only the first time, for code that runs for each item. Each process keeps its own count."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def debug(self, message: str, *args: object, exc_info: bool = False) -> None:
        """Call `logger.debug`, unless this `message` has been logged before with any `args`."""
        if message not in self._logged:
            self._logged.add(message)
            logger.debug(message, *args, exc_info=exc_info, stacklevel=2)
