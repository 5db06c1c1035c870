"""Tables that the tests share, and reading them without any training."""

import numpy as np
import pandas as pd

from jreg.reading import tables
from jreg.reading.blocks import Style
from jreg.tabular import rows


def shop(count=400, seed=0):
    """Orders. The noise in `spend` grows with `price`, and `mood` has a known chance."""
    random = np.random.default_rng(seed)
    city = random.choice(["Paris", "Zürich", "São Paulo"], count)
    price = random.uniform(1, 5000, count).round(2)
    praise = random.random(count) < 0.5
    words = random.choice(["box", "late", "blue", "again", "a", "gift", "for", "me"], (count, 3))
    table = pd.DataFrame(
        {
            "order_id": [f"{n:06d}" for n in range(count)],
            "city": city,
            "price": price,
            "weight_kg": np.where(
                random.random(count) < 0.1, np.nan, random.random(count).round(3)
            ),
            "delta": random.normal(size=count).round(1),
            "member": random.choice(["yes", "no"], count),
            "day": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(random.integers(0, 400, count), "D"),
            "remark": [
                " ".join([*w, "good" if p else "poor"]) for w, p in zip(words, praise, strict=True)
            ],
            "currency": "EUR",
        }
    )
    mean = 50 + price / 100 + 20 * (city == "Zürich") + 15 * praise
    chance = 1 / (1 + np.exp(-2 * table["delta"]))
    return table.assign(
        spend=(mean + random.normal(size=count) * (1 + price / 500)).round(2),
        mood=np.where(random.random(count) < chance, "=happy", "<b>sad</b>"),
    )


def prepared(table, target="spend", task=None, read=None, style=None, **roles):
    names = {role: roles.get(role, []) for role in ("drop", "keep", "weight", "group", "time")}
    given = rows.Roles(np.atleast_1d(target).tolist(), **names, read=read or {})
    return rows.prepare(tables.whole(table, given.names, Style(**style or {})), given, task)


def block(**columns):
    return tables.of_frame(pd.DataFrame(columns), Style())
