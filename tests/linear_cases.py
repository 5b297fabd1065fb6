"""Every combination of linear loss, penalty and intercept. `CASES` adds the class count."""

from widemargin import LinearSVC, LinearSVR, LogisticRegression

MODELS = [
    LogisticRegression(),
    LogisticRegression(l1_ratio=1),
    LogisticRegression(l1_ratio=0.5),
    LogisticRegression(fit_intercept=False),
    LinearSVC(),
    LinearSVC(penalty="l1"),
    LinearSVC(penalty="l1", penalize_intercept=False),
    LinearSVC(loss="hinge", intercept_scaling=5),
    LinearSVC(loss="hinge", penalize_intercept=False),
    LinearSVC(loss="hinge", fit_intercept=False),
    LinearSVR(),
    LinearSVR(epsilon=0.3, penalize_intercept=False),
    LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive"),
]
CRAMMER_SINGER = [
    LinearSVC(multi_class="crammer_singer", penalize_intercept=flag) for flag in (True, False)
]
CASES = [(m, 2) for m in MODELS] + [(m, 3) for m in MODELS[:8] + CRAMMER_SINGER]
