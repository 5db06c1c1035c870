"""The keys that a config may give the built-in recipe, and the values that each takes."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from jreg.models.noise import UNIT_KINDS
from jreg.standard.choices import CHOICES

Fraction = Annotated[float, Field(ge=0, lt=1)]
Strength = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Section(pydantic.BaseModel, strict=True, extra="forbid"):
    """A TOML table, with no unknown keys and no silent conversions."""


class Standard(Section):
    """The hyperparameters of the built-in recipe. It has the defaults."""

    model: Literal[tuple(CHOICES["model"])] | None = None  # type: ignore[valid-type]
    hidden: list[PositiveInt] | None = None
    channels: list[PositiveInt] | None = None
    activation: Literal[tuple(CHOICES["activation"])] | None = None  # type: ignore[valid-type]
    precision: Literal["float32", "bfloat16"] | None = None
    batch_ensemble: PositiveInt | None = None

    dropout: Fraction | list[Fraction] | None = None
    input_dropout: Fraction | None = None
    dropout_kind: Literal[UNIT_KINDS] | None = None  # type: ignore[valid-type]
    channel_dropout: Fraction | None = None
    dropconnect: Fraction | None = None

    loss: Literal[tuple(CHOICES["loss"])] | None = None  # type: ignore[valid-type]
    label_smoothing: Fraction | None = None
    class_weights: Literal["balanced"] | list[Strength] | None = None
    tree: Literal["huffman", "balanced"] | list[Any] | None = None
    huber_delta: Positive | None = None
    bins: Annotated[int, Field(ge=2)] | None = None

    l1: Strength | None = None
    l2: Strength | None = None
    elastic_net: Strength | None = None
    l1_ratio: Share | None = None
    group_lasso: Strength | None = None
    activation_l1: Strength | None = None
    kl_sparsity: Strength | None = None
    sparsity_target: Annotated[float, Field(gt=0, lt=1)] | None = None
    tie_to_start: Strength | None = None
    weight_decay: Strength | None = None
    proximal_l1: Strength | None = None
    max_norm: Positive | None = None

    adversarial: Literal["pgd", "fast", "fgsm", "noise"] | None = None
    adversarial_share: Share | None = None
    attack_steps: PositiveInt | None = None
    virtual_adversarial: Strength | None = None
    epsilon: Strength | None = None
    robust_epsilon: Strength | None = None
    bounds: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    norm: Literal["inf", "2", 2] | None = None
    input_gradient: Strength | None = None
    tangent_propagation: Strength | None = None
    affine: Strength | None = None

    optimizer: Literal[tuple(CHOICES["optimizer"])] | None = None  # type: ignore[valid-type]
    lr: Strength | None = None
    momentum: Fraction | None = None
    damping: Strength | None = None
    schedule: Literal[tuple(CHOICES["schedule"])] | None = None  # type: ignore[valid-type]
    warmup: Strength | None = None
    decay: Strength | None = None
    decay_every: Positive | None = None
    decay_factor: Strength | None = None
    cycle: Positive | None = None
    lr_floor: Share | None = None
    plateau_patience: Positive | None = None
    average: Fraction | Literal["uniform"] | None = None
    average_from: Share | None = None
    record_update_ratio: bool | None = None

    epochs: PositiveInt | None = None
    batch_size: PositiveInt | Literal["full"] | None = None
    patience: PositiveInt | None = None
    min_epochs: NonNegativeInt | None = None
