"""LARS: to Momentum what LAMB is to Adam."""

from progdiff.strategies.lamb import Lamb


class Lars(Lamb):
    name, order, meta_optimizer, optimizer = "lars", 57, "LarsOptimizer", "momentum"


STRATEGY = Lars()
