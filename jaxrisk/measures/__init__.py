"""Risk measures of a return distribution.

Rewards are gains, so `tail=0.1` selects the lowest 10% of returns. This package does not import
JAX or NumPy until a measure is instantiated, so that `--help` can list the measures quickly.
"""

from jaxrisk.measures.base import Measure as Measure
from jaxrisk.measures.base import MomentMeasure as MomentMeasure
from jaxrisk.measures.distribution import Distribution as Distribution
from jaxrisk.measures.registry import MEASURES as MEASURES
from jaxrisk.measures.registry import register_measure as register_measure

# Importing a module registers its measures. Reports list them in this order.
# isort: off
from jaxrisk.measures.mean_variance import Mean as Mean, Variance as Variance
from jaxrisk.measures.cvar import CVaR as CVaR
from jaxrisk.measures.entropic import Entropic as Entropic
from jaxrisk.measures.evar import EVaR as EVaR
from jaxrisk.measures.semivariance import Semivariance as Semivariance
from jaxrisk.measures.chance import Chance as Chance
