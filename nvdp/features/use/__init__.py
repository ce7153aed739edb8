"""This package turns the driver's samples into each container's use, time idle and excess over its share."""
