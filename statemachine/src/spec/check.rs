//! Refusing a spec that could never run, before it costs anything.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use super::{Env, InputText, JobSpec, Stdin};
use crate::{GateName, Span, placement::MAX_RANKS};

const MAX_APPS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
/// Linux's own limit for a program's arguments and environment is usually 2 MiB.
const MAX_TEXT_BYTES: usize = 8 << 20;
const MIN_LEASE: Span = Span::from_secs(1);

/// Why a spec is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum SpecError {
    #[error("a job needs a program: give \"apps\" an entry such as {{\"argv\":[\"hostname\"]}}")]
    NoProgram,
    #[error("a job may have at most {MAX_APPS} programs and {MAX_APPS} held gates")]
    TooManyParts,
    #[error("a job needs from 1 to {MAX_RANKS} ranks, and each program at least one")]
    RankCount,
    #[error("a name may be at most {MAX_NAME_BYTES} bytes long")]
    LongName,
    #[error("arguments and environment exceed {MAX_TEXT_BYTES} bytes; pass large data in a file")]
    TooLarge,
    #[error("arguments, paths and variables cannot hold a NUL byte")]
    Nul,
    #[error("a variable's name cannot be empty or hold '='")]
    VariableName,
    #[error("standard input is meant for rank {rank}, but the job has only {size} ranks")]
    StdinRank { rank: u32, size: u64 },
    #[error("\"input\" may be 1 MiB at most, and \"stdin\" must say which ranks read it")]
    Input,
    #[error("no rank waits at gate {0}, so it cannot be held; hold mapped, a fence or your own")]
    Unholdable(GateName),
    #[error("a lease must last at least {MIN_LEASE}")]
    ShortLease,
    #[error("\"beside\" needs a \"parent\" job, and exactly one program")]
    Beside,
}

impl JobSpec {
    /// Checks all that can be checked without knowing the nodes.
    pub fn check(&self) -> Result<(), SpecError> {
        let require = |holds: bool, error| if holds { Ok(()) } else { Err(error) };
        let has_program = |app: &super::App| app.argv.first().is_some_and(|name| !name.is_empty());
        require(!self.apps.is_empty() && self.apps.iter().all(has_program), SpecError::NoProgram)?;
        require(self.apps.len().max(self.hold.len()) <= MAX_APPS, SpecError::TooManyParts)?;
        require(self.recovery.lease >= MIN_LEASE, SpecError::ShortLease)?;
        require(!self.beside || self.parent.is_some() && self.apps.len() == 1, SpecError::Beside)?;

        let counts = || self.apps.iter().map(|app| app.procs.map(u64::from));
        let fits = counts().flatten().sum::<u64>() <= MAX_RANKS.into();
        require(fits && counts().all(|procs| procs != Some(0)), SpecError::RankCount)?;
        if let (Stdin::Rank(rank), Some(size)) = (self.io.stdin, counts().sum::<Option<u64>>()) {
            require(u64::from(rank.0) < size, SpecError::StdinRank { rank: rank.0, size })?;
        }
        if let Some(input) = &self.io.input {
            let fits = input.as_bytes().len() <= InputText::MAX_BYTES;
            require(fits && self.io.stdin != Stdin::None, SpecError::Input)?;
        }

        let names = self.apps.iter().flat_map(|app| &app.name).chain(&self.name);
        let mut names = names.chain(self.torch_names());
        require(names.all(|name| name.len() <= MAX_NAME_BYTES), SpecError::LongName)?;
        let is_name = |name: &OsStr| !name.is_empty() && !name.as_encoded_bytes().contains(&b'=');
        require(self.variables().all(|(name, _)| is_name(name)), SpecError::VariableName)?;
        require(self.texts().all(|text| !text.as_encoded_bytes().contains(&0)), SpecError::Nul)?;
        let bytes: usize = self.texts().map(|text| text.len() + 1).sum();
        require(bytes <= MAX_TEXT_BYTES, SpecError::TooLarge)?;

        match self.hold.iter().find(|gate| !gate.can_be_held()) {
            Some(gate) => Err(SpecError::Unholdable(gate.clone())),
            None => Ok(()),
        }
    }

    fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.apps.iter().flat_map(|app| &app.env).chain(&self.env).flat_map(Env::iter)
    }

    fn torch_names(&self) -> impl Iterator<Item = &String> {
        self.torch.iter().flat_map(|it| [&it.role, &it.run_id, &it.master_addr]).flatten()
    }

    /// Everything that ends up in a C string.
    fn texts(&self) -> impl Iterator<Item = &OsStr> {
        self.apps
            .iter()
            .flat_map(|app| app.argv.iter().chain(&app.cwd).chain(&app.prefix))
            .chain(&self.cwd)
            .chain(self.user_variables.iter().flatten())
            .chain(self.apps.iter().flat_map(|app| app.env_only.iter().flatten()))
            .chain(&self.io.output_filename)
            .map(|text| &**text)
            .chain(self.torch_names().map(OsStr::new))
            .chain(self.variables().flat_map(|(name, value)| [name, value]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(json: &str) -> Result<(), SpecError> {
        serde_json::from_str::<JobSpec>(json).unwrap().check()
    }

    #[test]
    fn a_spec_that_cannot_run_is_refused_with_its_cause() {
        assert_eq!(check(r#"{"apps":[{"argv":["sleep","1"],"procs":4}]}"#), Ok(()));
        for (json, error) in [
            (r#"{}"#, SpecError::NoProgram),
            (r#"{"apps":[{"argv":[""]}]}"#, SpecError::NoProgram),
            (r#"{"apps":[{"argv":["a"],"procs":0}]}"#, SpecError::RankCount),
            (r#"{"apps":[{"argv":["a"],"procs":4000000000}]}"#, SpecError::RankCount),
            (r#"{"apps":[{"argv":["a\u0000"]}]}"#, SpecError::Nul),
            (r#"{"apps":[{"argv":["a"],"env":{"A=B":""}}]}"#, SpecError::VariableName),
            (r#"{"apps":[{"argv":["a"]}],"io":{"input":"unread"}}"#, SpecError::Input),
            (r#"{"apps":[{"argv":["a"]}],"beside":true}"#, SpecError::Beside),
            (
                r#"{"apps":[{"argv":["a"]}],"hold":["terminated"]}"#,
                SpecError::Unholdable(GateName::Terminated),
            ),
            (
                r#"{"apps":[{"argv":["a"],"procs":2}],"io":{"stdin":{"rank":2}}}"#,
                SpecError::StdinRank { rank: 2, size: 2 },
            ),
        ] {
            assert_eq!(check(json), Err(error), "{json}");
        }
    }
}
