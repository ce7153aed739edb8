"""This package gives each new pod its model, and a waiting pod a second try."""
