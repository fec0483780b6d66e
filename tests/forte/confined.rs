//! Older and confined machines: Forte works there, or fails at once and names what it lacks.
