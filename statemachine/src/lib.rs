//! Forte's statemachine.
