"""Whole training runs, as the command line makes them, and the folders that they leave."""

from jaxreg.runs._predictors import Classifier, Regressor
from jaxreg.runs._trained import load_inputs, load_model

__all__ = ["Classifier", "Regressor", "load_inputs", "load_model"]
