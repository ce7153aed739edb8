"""This package turns the commands' documents into text for people."""
