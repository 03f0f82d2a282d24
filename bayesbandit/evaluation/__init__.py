"""What would another policy have earned on this log?"""

from bayesbandit.evaluation.comparison import evaluate

__all__ = ["evaluate"]
