"""Did a run learn? The untrained model at its best is the control that a gain has to beat."""
