//! Pages of things that are ordered by name, and vary in size.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::page::{self, MAX_PAGE_ROWS};

/// A page ends early once it holds this much.
const PAGE_BYTES: usize = 8 << 20;

/// Which page.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct NamePaging {
    /// The last page's `next`.
    pub after: Option<String>,
    /// The most that the page may hold: 1,000 by default, and up to 10,000.
    pub limit: Option<u32>,
}

impl NamePaging {
    /// As much as a page can hold.
    pub fn largest(after: Option<String>) -> Self {
        Self { after, limit: Some(MAX_PAGE_ROWS) }
    }
}

/// The first page of `all`, and the name of its last row if more follow.
pub(super) fn take_page<T, N>(
    all: impl Iterator<Item = T>,
    limit: Option<u32>,
    bytes: impl Fn(&T) -> usize,
    name: impl Fn(&T) -> N,
) -> (Vec<T>, Option<N>) {
    let (mut rows, mut next) = page::first(all, limit, &name);
    let mut total = 0;
    let full_at = rows.iter().position(|row| {
        total += bytes(row);
        total >= PAGE_BYTES
    });
    if let Some(last) = full_at.filter(|last| last + 1 < rows.len()) {
        rows.truncate(last + 1);
        next = rows.last().map(name);
    }
    (rows, next)
}
