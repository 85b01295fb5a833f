"""The HTML evaluation report: metrics, training curves and error analysis."""
