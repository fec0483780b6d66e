//! App files: a command line on each line, quoted as in a shell.

use std::{ffi::OsString, path::Path};

use forte_launcher::resources::read_text;
use forte_statemachine::placement::{Lookalike, numbered_lines};

use super::{Segment, UsageError, split};

/// Hands `read` the programs of an app file.
pub fn read_app_file(
    path: &Path,
    mut read: impl FnMut(&Segment) -> Result<(), UsageError>,
) -> Result<(), UsageError> {
    // Hydra's files may also end a line with the separator.
    let is_blank = |segment: &Segment| segment.options.is_empty() && segment.argv.is_empty();
    let text = read_text("app file", path)?;
    for (line, content) in numbered_lines(&text) {
        let mut read_line = || {
            let segments = split(&words(content)?)?;
            segments.iter().filter(|segment| !is_blank(segment)).try_for_each(&mut read)
        };
        read_line().map_err(|cause| UsageError::AppFile {
            path: path.into(),
            line,
            cause: cause.into(),
        })?;
    }
    Ok(())
}

fn words(line: &str) -> Result<Vec<OsString>, UsageError> {
    // Spaces of any kind at the ends mean nothing, unless a backslash keeps one.
    let line = line.trim_start();
    let line = Some(line.trim_end()).filter(|line| !line.ends_with('\\')).unwrap_or(line);
    let words = shlex::split(line);
    let is_text = |text: &str| !text.contains(['\0', char::REPLACEMENT_CHARACTER]);
    if !words.as_ref().map_or(is_text(line), |words| words.iter().all(|word| is_text(word))) {
        return Err(UsageError::NotText);
    }
    // A quotation that is not closed may have been closed with a curly quote.
    let suspects = if words.is_some() { unquoted(line) } else { line.char_indices().collect() };
    for (at, character) in suspects {
        if let Some(found) = Lookalike::of(character).filter(|_| !is_apostrophe(line, at)) {
            let start = line[..at].rfind([' ', '\t']).map_or(0, |space| space + 1);
            let word = line[start..].split([' ', '\t']).next().unwrap_or_default().into();
            return Err(UsageError::UnquotedLookalike { word, found });
        }
    }
    Ok(words.ok_or(UsageError::AppLine)?.into_iter().map(OsString::from).collect())
}

/// The characters that are not quoted, escaped or in a comment, with their offsets.
fn unquoted(line: &str) -> Vec<(usize, char)> {
    let mut bare = Vec::new();
    let (mut quote, mut starts_word) = (None, true);
    let mut characters = line.char_indices();
    while let Some((at, character)) = characters.next() {
        match (quote, character) {
            (None, '#') if starts_word => break,
            (None | Some('"'), '\\') => _ = characters.next(),
            (None, '"' | '\'') => quote = Some(character),
            (None, _) => bare.push((at, character)),
            (Some(open), _) if open == character => quote = None,
            (Some(_), _) => {}
        }
        starts_word = matches!(character, ' ' | '\t');
    }
    bare
}

/// Between two letters, as in a name, a right single quote cannot be closing anything.
fn is_apostrophe(line: &str, at: usize) -> bool {
    let (before, rest) = line.split_at(at);
    let after = rest.strip_prefix('\u{2019}').unwrap_or_default();
    before.ends_with(char::is_alphabetic) && after.starts_with(char::is_alphabetic)
}
