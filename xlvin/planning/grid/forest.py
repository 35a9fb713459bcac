"""Decision trees over bytes.

A route of a thousand steps goes wrong on one wall in a thousand, or on a chance of a thousandth that the episode
ends. A tree gives an event that never happens a probability of exactly zero, and ignores noise altogether.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

MAX_DEPTH = 12
CLASSES = 16  # targets that take more values than this are binned
LEAST_EVIDENCE = 3.0  # in nats, for a split, once the choice of its feature and threshold is paid for
WEAKEST_TRIAL = 6.0  # how far short of that a split may fall and still be tried
LEAF, NO_SPLIT = (0, 255, 0, 0.0), (0, 0, -np.inf)


class Question(NamedTuple):
    """What one tree is to predict, from n examples."""

    features: np.ndarray  # [n, D]
    targets: np.ndarray  # [n]
    doubts: np.ndarray  # [D], the further evidence that a split on each feature needs


class Forest(NamedTuple):
    """The nodes of T trees. A node leads to its child, or to the one after if its feature is above its threshold."""

    roots: np.ndarray  # [T]
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray  # a leaf is its own child, and its threshold cannot be passed
    means: np.ndarray

    @classmethod
    def grow(cls, questions: Iterable[Question]) -> Forest:
        roots: list[int] = []
        nodes: list[tuple[int, int, int, float]] = []

        def fill(node: int, question: Question, classes: np.ndarray, depth: int, on_trial: bool = False) -> float:
            """Return the evidence gained. A weak split stays only if those just below it make up for it."""
            features, targets, doubts = question
            nodes[node] = (0, 255, node, targets.mean(dtype=float) if len(targets) else 0.0)
            feature, threshold, gain = _best_split(features, classes, doubts) if depth < MAX_DEPTH else NO_SPLIT
            if gain <= (0 if on_trial else -WEAKEST_TRIAL):
                return 0.0
            child, above, weak = len(nodes), features[:, feature] > threshold, gain <= 0
            nodes.extend([LEAF] * 2)
            for offset, rows in enumerate((~above, above)):
                gain += fill(
                    child + offset, Question(features[rows], targets[rows], doubts), classes[rows], depth + 1, weak
                )
            if gain <= 0:
                del nodes[child:]
                return 0.0
            nodes[node] = (feature, threshold, child, 0.0)
            return gain

        for question in questions:
            roots.append(len(nodes))
            nodes.append(LEAF)
            fill(roots[-1], question, _classes(question.targets), 0)
        return cls(np.array(roots), *map(np.array, zip(*nodes, strict=True)))

    def __call__(self, features: np.ndarray, trees: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """The mean target of each tree's leaf, [n, D] to [n, T]."""
        rows, nodes = np.arange(len(features))[:, None], np.tile(self.roots[trees], (len(features), 1))
        while ((children := self.children[nodes]) != nodes).any():
            nodes = children + (features[rows, self.features[nodes]] > self.thresholds[nodes])
        return self.means[nodes]

    def features_in_use(self) -> np.ndarray:
        return self.features[self.thresholds < 255]


def evidence(counts: np.ndarray) -> np.ndarray:
    """The log probability of the classes counted along the last axis, under a Dirichlet prior of weight 1."""
    prior = 1 / counts.shape[-1]
    return (gammaln(counts + prior) - gammaln(prior)).sum(-1) - gammaln(counts.sum(-1) + 1)


def _classes(targets: np.ndarray) -> np.ndarray:
    """Counting classes needs no unit for the targets. Even bins set rare extremes apart, and quantiles the bulk."""
    edges = np.unique(targets)
    if len(edges) > CLASSES:
        shares = np.linspace(0, 1, CLASSES + 1)
        edges = np.union1d(np.quantile(targets, shares), edges[0] + shares * (edges[-1] - edges[0]))
    return edges.searchsorted(targets)


def _best_split(features: np.ndarray, classes: np.ndarray, doubts: np.ndarray) -> tuple[int, int, float]:
    """A feature, a threshold, and the evidence for them beyond what is needed."""
    kinds, classes = np.unique(classes, return_inverse=True)
    if len(kinds) < 2 or not len(varying := np.flatnonzero(features.min(0) < features.max(0))):
        return NO_SPLIT
    codes = features[:, varying] + 256 * np.arange(len(varying))
    flat = np.bincount((codes * len(kinds) + classes[:, None]).ravel(), minlength=len(varying) * 256 * len(kinds))
    counts, total = flat.reshape(-1, len(kinds)), np.bincount(classes)
    seen = np.flatnonzero(counts.any(1))
    feature, value = np.divmod(seen, 256)
    below = counts[seen].cumsum(0) - feature[:, None] * total
    gaps = np.diff(value, append=0) * (np.diff(feature, append=-1) == 0)  # zero after a feature's highest value

    gains = evidence(below) + evidence(total - below) - evidence(total)
    gains -= LEAST_EVIDENCE + doubts[varying][feature] + np.log(np.bincount(feature) - 1)[feature]
    best = np.where(gaps > 0, gains + gaps / 256, -np.inf).argmax()  # of splits alike, the one with the widest margin
    return varying[feature[best]], value[best] + gaps[best] // 2, gains[best]
