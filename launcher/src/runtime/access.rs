//! Who a token belongs to.
//!
//! Every token but the owner's is a claim signed with the owner's, so none needs storing, any
//! server can check it, and it gives away nothing about the others.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use forte_registry::net::Token;
use forte_statemachine::{JobId, RunId};
use ring::hmac;

use super::Runtime;
use crate::Error;

const READER: &str = "reader";

/// The holder of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Principal {
    /// May do anything.
    Owner,
    /// May read anything.
    Reader,
    /// A rank of this run, which is not over.
    Rank(RunId),
}

/// The read-only token that goes with an owner's.
pub fn reader_token(owner: &Token) -> Token {
    sign(owner, READER)
}

fn sign(owner: &Token, claim: &str) -> Token {
    let key = hmac::Key::new(hmac::HMAC_SHA256, owner.expose().as_bytes());
    let signature = BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, claim.as_bytes()));
    format!("{claim}.{signature}").into()
}

/// The principal that a token was made for, even if its run is over.
fn identify(owner: &Token, presented: &str) -> Option<Principal> {
    if owner.matches(presented) {
        return Some(Principal::Owner);
    }
    let (claim, _) = presented.rsplit_once('.')?;
    if !sign(owner, claim).matches(presented) {
        return None;
    }
    if claim == READER {
        return Some(Principal::Reader);
    }
    RunId::parse(claim).map(Principal::Rank)
}

impl Runtime {
    /// Who holds this token, if anyone. A rank's token ends with its attempt.
    pub async fn authenticate(&self, token: &str) -> Result<Option<Principal>, Error> {
        let principal = identify(&self.config().token, token);
        let Some(Principal::Rank(run)) = principal else { return Ok(principal) };
        // A rank can be quicker than this server's copy of the log.
        let is_live = self.view(|state| state.run(run).is_some())
            || self.state(|state| state.run(run).is_some()).await?;
        Ok(principal.filter(|_| is_live))
    }

    /// Whether a principal may know of a job. A rank knows its own and that job's descendants.
    pub fn may_touch(&self, principal: Principal, job: JobId) -> bool {
        match principal {
            Principal::Owner | Principal::Reader => true,
            Principal::Rank(run) => self.view(|state| state.descends_from(job, run.job)),
        }
    }

    pub(crate) fn rank_token(&self, run: RunId) -> Token {
        sign(&self.config().token, &run.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_proves_its_own_claim_and_no_other() {
        let owner = Token::generate();
        let run = RunId { job: 7.into(), attempt: 0.into() };
        let rank = sign(&owner, &run.to_string());
        assert_eq!(identify(&owner, owner.expose()), Some(Principal::Owner));
        assert_eq!(identify(&owner, reader_token(&owner).expose()), Some(Principal::Reader));
        assert_eq!(identify(&owner, rank.expose()), Some(Principal::Rank(run)));

        assert_eq!(identify(&owner, &rank.expose().replacen('7', "8", 1)), None);
        assert_eq!(identify(&Token::generate(), rank.expose()), None);
        assert_eq!(identify(&owner, ""), None);
    }
}
