"""One fit, for `Trainer`, the searches and the estimators: its options, its rows, and the run itself."""
