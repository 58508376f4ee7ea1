"""The processes that compile, check and time, and the evaluator that uses them."""
