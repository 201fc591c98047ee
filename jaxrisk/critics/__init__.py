"""Critics: learned predictions of the mean and the variance of the return."""
