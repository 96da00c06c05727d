apiVersion: v2
name: tokenloom
description: A language-model server for gRPC callers, with the same bits on any batch and shard count
type: application
version: 0.1.0
appVersion: "0.1.0"
# gRPC probes, and the disruption budget's policy for unhealthy pods.
kubeVersion: ">=1.27.0-0"
