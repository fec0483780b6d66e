//! What Forte needs of the machine that it runs on, and what it does where that is refused.
//!
//! `docs/system.md` has the whole list.

mod calls;
mod descriptors;
mod interfaces;
mod limits;
mod procfs;

pub use self::{
    calls::{Refused, Role, check_calls, lock_refused, missing_features, refused, refuses_binding},
    descriptors::open_descriptors,
    interfaces::ipv4_interfaces,
    limits::{limit_hint, limit_text},
    procfs::{OWN_PROGRAM, ProcessTable, boot_id, own_program, own_program_path, parent_of},
};
