apiVersion: v2
name: nvidia-device-plugin
description: Stands in for the stock chart, with its DaemonSet's name and selector, around a plain plugin
version: 0.0.0
