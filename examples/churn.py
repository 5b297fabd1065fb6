"""Analyze a business table: which customers will leave, how reliably, and what drives it."""

import common
import numpy as np
import pandas as pd

import widemargin
from widemargin import plot, report, workbench

arguments = common.parse_arguments(__doc__)
arguments.out.mkdir(parents=True, exist_ok=True)


def generate_customers(row_count, seed):
    """Synthetic subscribers, with an identifier, categories, currency text and missing values."""
    generator = np.random.default_rng(seed)
    contract = generator.choice(["monthly", "annual", "two-year"], row_count, p=[0.5, 0.3, 0.2])
    tenure = generator.integers(1, 73, row_count)
    fee = generator.normal(60, 18, row_count).clip(15)
    support_calls = generator.poisson(1.5, row_count)
    log_odds = (
        2.2 * (contract == "monthly") - 0.05 * tenure + 0.6 * support_calls + 0.02 * fee - 3.2
    )
    has_churned = generator.logistic(size=row_count) < log_odds
    return pd.DataFrame(
        {
            "customer_id": [f"C{seed}{number:05}" for number in range(row_count)],
            "region": generator.choice(["north", "south", "east", "west"], row_count),
            "contract": contract,
            "tenure_months": tenure,
            "monthly_fee": [f"${value:.2f}" for value in fee],
            "support_calls": np.where(generator.random(row_count) < 0.05, np.nan, support_calls),
            "churned": np.where(has_churned, "yes", "no"),
        }
    )


history_path, current_path = arguments.out / "customers.csv", arguments.out / "current.csv"
generate_customers(600 if arguments.small else 5000, seed=1).to_csv(history_path, index=False)
generate_customers(200, seed=2).drop(columns="churned").to_csv(current_path, index=False)

# Each step is also a command: widemargin describe, evaluate, train and predict.
print(report.text_of(workbench.describe(history_path)))

# Cross-validation: accuracy beside the baseline, then precision, recall, F1 and AUC by class.
evaluation = workbench.evaluate(history_path, model="logistic")
print(report.text_of(evaluation))
common.save_figure(plot.roc_curve(evaluation), arguments, "churn_roc")

training = workbench.train(history_path, model="logistic")
common.save_figure(plot.largest_effects(training.model, history_path), arguments, "churn_effects")
widemargin.save(training.model, arguments.out / "churn.wm")

model = widemargin.load(arguments.out / "churn.wm")
predictions = workbench.predict(model, current_path, probabilities=True, keep=["customer_id"]).table
print("The current customers who are most likely to leave:")
print(predictions.nlargest(5, predictions.columns[-1]).to_string(index=False))
