//! Calls between the pods of a Kubernetes job, over RDMA lanes that repair themselves.
