"""The errors that this package raises. Each message gives the cause and the remedy."""


class ExplainerError(Exception):
    """Base of every error of this package."""


class InputError(ExplainerError, ValueError):
    """An argument, batch or model cannot be explained as it is."""


class StaleError(InputError):
    """The model or the training set is not the one that was fitted."""


class StorageError(InputError):
    """A stored file is damaged, or from a newer format."""


class NumericalError(ExplainerError, ValueError, RuntimeError):
    """A value is not finite, or a solver missed its tolerance."""


class BudgetError(ExplainerError, MemoryError, ValueError):
    """A request does not fit the memory budget."""
