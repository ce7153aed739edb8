apiVersion: v2
name: nvdp
description: A device plugin that offers NVIDIA GPUs under per-model resource names
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">= 1.22.0-0"
