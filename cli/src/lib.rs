//! The laneway command, the operator, the agent and laneway-ps.
