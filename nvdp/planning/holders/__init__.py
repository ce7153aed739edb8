"""This package works out who holds each device, from the kubelet's records and the driver's processes."""
