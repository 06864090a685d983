"""Algorithm 1 of the paper, around any learner with scikit-learn's interface."""
