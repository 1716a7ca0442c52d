//! Tests that need the lab: a real API server, guests or nodes. `make test` puts their tools on PATH.

mod chaos;
mod chart;
mod chart_values;
mod conformance;
mod huge;
mod manifests;
mod nodes;
mod pods;
mod release;
mod unreadable;
mod verbs;
mod verbs_bulk;
