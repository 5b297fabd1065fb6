"""Tables whose rows are not independent: groups, duplicates and time series."""

import numpy as np
import pandas as pd


def make_noise(row_count, column_count=4, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(row_count, column_count))).add_prefix("f_")
    return table.assign(label=random.choice(["no", "yes"], row_count))


def make_flags(row_count, column_count, seed=0):
    table = make_noise(row_count, column_count, seed)
    return table.iloc[:, :-1].gt(0).replace({True: "y", False: "n"}).assign(label=table["label"])


def repeat_rows(table, count):
    repeated = table.loc[table.index.repeat(count)]
    return repeated.sample(frac=1, random_state=0).reset_index(drop=True)


def make_visits(patient_count=60, visit_count=5, name="patient_id"):
    table = make_noise(patient_count)
    table.insert(0, name, np.arange(patient_count) + 100)
    table = repeat_rows(table, visit_count)
    table.iloc[:, 1:-1] += np.random.default_rng(1).normal(0, 0.01, (len(table), 4))
    return table


def make_walk(day_count=400, seed=0):
    random = np.random.default_rng(seed)
    dates = pd.date_range("2021-01-01", periods=day_count)
    noise, steps = random.normal(size=(2, day_count))
    return pd.DataFrame({"date": dates, "noise": noise, "price": steps.cumsum()})


def make_panel(name, entity_count, day_count):
    walks = [make_walk(day_count, k).assign(**{name: f"S{k}"}) for k in range(entity_count)]
    return pd.concat(walks, ignore_index=True)[[name, "date", "noise", "price"]]
