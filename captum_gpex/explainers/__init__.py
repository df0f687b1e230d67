"""Global importances, each an explainer on the one base class."""
