//! Paging. A list takes `limit` and `after`, and its `next` is the `after` of the following page.

/// Rows in a page, unless the request says otherwise.
const DEFAULT_ROWS: u32 = 1000;

/// A larger `limit` counts as this.
pub(crate) const MAX_PAGE_ROWS: u32 = 10_000;

/// How many rows to send for a `limit`.
pub(crate) fn rows(limit: Option<u32>) -> usize {
    limit.unwrap_or(DEFAULT_ROWS).clamp(1, MAX_PAGE_ROWS) as usize
}

/// The first page of `all`, and the key of its last row if more follow.
pub(crate) fn first<T, K>(
    all: impl IntoIterator<Item = T>,
    limit: Option<u32>,
    key: impl FnOnce(&T) -> K,
) -> (Vec<T>, Option<K>) {
    let mut all = all.into_iter();
    let page: Vec<T> = all.by_ref().take(rows(limit)).collect();
    let next = all.next().and(page.last()).map(key);
    (page, next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_with_more_behind_it_has_a_next() {
        assert_eq!(first(1..=3, Some(2), |row| *row), (vec![1, 2], Some(2)));
        assert_eq!(first(1..=2, Some(2), |row| *row), (vec![1, 2], None));
        assert_eq!(first(1..=2, Some(0), |row| *row), (vec![1], Some(1)));
    }
}
