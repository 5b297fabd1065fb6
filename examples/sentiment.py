"""Whether a review is positive or negative, and the most predictive words."""

import common
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from widemargin import DescentClassifier, LogisticRegression, plot

arguments = common.parse_arguments(
    __doc__, data_help="a CSV or ARFF file: the text first, the sentiment last"
)
texts, test_texts, y, y_test = train_test_split(*common.load_reviews(arguments), random_state=0)
vectorizer = TfidfVectorizer(min_df=2, sublinear_tf=True)
X, X_test = vectorizer.fit_transform(texts), vectorizer.transform(test_texts)  # Both stay sparse.
words = vectorizer.get_feature_names_out()
print(f"{len(y):,} reviews to train on, with {len(words):,} different words")

C = 3
alpha = 1 / (C * len(y))  # The same penalty, in the terms of a mean loss.
models = {
    "descent": DescentClassifier(alpha=alpha, optimizer="momentum").fit(X, y),
    "exact": LogisticRegression(C=C).fit(X, y),
}
costs, accuracies = {}, {}
for name, model in models.items():
    costs[name] = log_loss(y, model.predict_proba(X)) + alpha * np.sum(model.coef_**2) / 2
    accuracies[name] = model.score(X_test, y_test)
    print(f"{name:>8}: cost {costs[name]:.4f}, test accuracy {accuracies[name]:.1%}")
    order = model.coef_[0].argsort()
    print(f"{model.classes_[0]:>18}:", *words[order[:5]])
    print(f"{model.classes_[1]:>18}:", *words[order[:-6:-1]])

common.save_figure(
    plot.largest_effects(models["descent"], names=words), arguments, "sentiment_words"
)
batch_costs = models["descent"].history_["cost"]
ax = plot.cost_curve(batch_costs, optimum=costs["exact"], label="descent, on each batch")
common.save_figure(ax, arguments, "sentiment_cost")
