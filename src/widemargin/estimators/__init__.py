"""scikit-learn's interface: validate, translate, delegate."""
