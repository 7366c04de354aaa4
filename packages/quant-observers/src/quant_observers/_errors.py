class ObserverError(ValueError):
    """An observer cannot take these values, or cannot give a scale."""


class NotObservedError(ObserverError):
    """A scale was asked of an observer that has seen no values."""


class NonFiniteError(ObserverError):
    """An observer was given NaN or infinity. That tensor left its statistics unchanged."""
