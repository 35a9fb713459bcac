"""Importing this module triggers torch's lazy imports. Preloading it in the forkserver saves each job over a second."""

from xlvin.experiments.periodic_evaluation import warm_up_torch

warm_up_torch()
