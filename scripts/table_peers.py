"""CatBoost and RealMLP with their defaults, for an interpreter of their own.

CatBoost has no build for Python 3.15, and pytabkit needs an older PyTorch. The arguments are the
peer's name and a pickle of `(x, y, whether y is an amount)`, where x is a dict of lists. The
pickle is replaced by the seconds to fit, and the predictions for the rows after y ends.
"""

import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import pandas as pd

warnings.simplefilter("ignore")
name, file = sys.argv[1], Path(sys.argv[2])
columns, targets, amount = pickle.loads(file.read_bytes())
x, y = pd.DataFrame(columns), pd.Series(targets).to_numpy()
words = list(x.select_dtypes(exclude="number"))
if name == "CatBoost":
    import catboost

    kind = catboost.CatBoostRegressor if amount else catboost.CatBoostClassifier
    model = kind(cat_features=words, verbose=0, allow_writing_files=False)
else:
    import pytabkit

    kind = pytabkit.RealMLP_TD_Regressor if amount else pytabkit.RealMLP_TD_Classifier
    model = kind(device="cpu", n_threads=os.process_cpu_count(), random_state=0)
    x = x.fillna(x.median(numeric_only=True)).astype(dict.fromkeys(words, "category"))
start = time.perf_counter()
model.fit(x[: len(y)], y)
took = time.perf_counter() - start
predicted = (model.predict if amount else model.predict_proba)(x[len(y) :])
file.write_bytes(pickle.dumps((took, predicted.tolist())))
