//! The files that MPICH leaves in `/dev/shm` when it is killed. PMI-1 has no way to register them.

use std::path::PathBuf;

use crate::pmi::world::View;

/// MPICH 5 names its segments after an FNV-1a hash of the job's name, and the node's number.
pub(super) fn named_after(view: &View) -> [PathBuf; 2] {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619);
    let world = view.world.namespace().bytes().fold(2_166_136_261, step);
    let node = view.world.layout.node_of(view.local.first().unwrap_or_default());
    ["shm", "vci"].map(|kind| format!("/dev/shm/mpich_{kind}_{world:x}_{node}").into())
}

/// MPICH 4 broadcasts a segment's random name in hexadecimal, and unlinks it after a barrier.
pub(super) fn announced_in(value: &str) -> Option<PathBuf> {
    let byte = |at| u8::from_str_radix(value.get(at..at + 2)?, 16).ok().filter(|&byte| byte != 0);
    let path = String::from_utf8((0..).step_by(2).map_while(byte).collect()).ok()?;
    let suffix = path.strip_prefix("/dev/shm/mpich_shar_tmp")?;
    suffix.bytes().all(|byte| byte.is_ascii_alphanumeric()).then(|| path.into())
}
