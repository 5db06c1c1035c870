"""Early stopping for one member, as a pure function of its scores."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rule(NamedTuple):
    epochs: Any  # where the training ends, or pauses
    patience: Any  # epochs without progress that end the training
    min_delta: Any  # the least improvement that is progress
    target: Any  # a score below this ends it too
    min_epochs: Any = np.int32(0)  # the patience is counted from this epoch


class Tracker(NamedTuple):
    epoch: Any = np.int32(0)  # epochs completed
    best_epoch: Any = np.int32(0)  # 0 until an epoch has a finite score
    best: Any = np.float32(np.inf)
    progress_epoch: Any = np.int32(0)  # the last epoch that made progress
    to_beat: Any = np.float32(np.inf)  # its score
    diverged: Any = np.False_


def running(tracker: Tracker, rule: Rule) -> Any:
    patient = tracker.epoch - tracker.progress_epoch < rule.patience
    unmet = tracker.best >= rule.target
    return (tracker.epoch < rule.epochs) & patient & unmet & ~tracker.diverged


def update(
    tracker: Tracker, rule: Rule, score: jax.Array, healthy: jax.Array, prefer_later: Any = False
) -> Tracker:
    """Record an epoch's score, where lower is better. A member that has ended stays as it is.

    Any improvement makes an epoch the best, but only one of over `min_delta` renews the patience.
    Of epochs that tie, the first is the best, or the last if `prefer_later`.
    """
    epoch = tracker.epoch + 1
    counts = healthy & jnp.isfinite(score)
    best = counts & ((score < tracker.best) | ((score == tracker.best) & prefer_later))
    progress = counts & (score < tracker.to_beat - rule.min_delta)
    new = Tracker(
        epoch=epoch,
        best_epoch=jnp.where(best, epoch, tracker.best_epoch),
        best=jnp.where(best, score, tracker.best),
        progress_epoch=jnp.where(
            progress | (epoch <= rule.min_epochs), epoch, tracker.progress_epoch
        ),
        to_beat=jnp.where(progress, score, tracker.to_beat),
        diverged=~healthy,
    )
    live = running(tracker, rule)
    return jax.tree.map(lambda new, old: jnp.where(live, new, old), new, tracker)


def status(tracker: Tracker, rule: Rule) -> np.ndarray:
    """How each member ended. One that never had a finite score has diverged."""
    ended = np.where(tracker.epoch < rule.epochs, "stopped", "finished")
    return np.where(tracker.diverged | (tracker.best_epoch == 0), "diverged", ended)
