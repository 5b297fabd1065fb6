"""The five SVM duals as one quadratic program, with its solver and its certificate."""
