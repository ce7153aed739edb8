"""This package sums up what every GPU node has published."""
