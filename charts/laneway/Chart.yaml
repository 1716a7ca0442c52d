apiVersion: v2
name: laneway
description: RDMA connections between pods that repair themselves
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
