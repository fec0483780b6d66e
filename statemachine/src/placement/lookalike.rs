//! Characters that word processors and web pages put in the place of plain ones.

/// A character that passes for a space, a quote, a hyphen or another mark, or cannot be seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this has {what} (U+{:04X}); {advice}", u32::from(*.character))]
pub struct Lookalike {
    character: char,
    what: &'static str,
    advice: &'static str,
}

impl Lookalike {
    /// Says what `character` passes for, if it passes for anything.
    pub fn of(character: char) -> Option<Self> {
        let (what, advice) = match character {
            ' ' | '\t' | '\n' | '\r' => return None,
            '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a no-break space", "type a plain space"),
            _ if character.is_whitespace() => ("an unusual space", "type a plain space"),
            '\u{2018}'..='\u{201f}' | '«' | '»' | '‹' | '›' | '′' | '″' | '´' | '＂' | '＇' => {
                ("a curly quote", "type ' or \"")
            }
            '\u{2013}' => ("an en dash", "type - or --"),
            '\u{2014}' => ("an em dash", "type - or --"),
            '\u{2010}'..='\u{2015}' | '\u{2212}' | '\u{fe63}' | '\u{ff0d}' => {
                ("a typographic dash", "type - or --")
            }
            '：' | '＝' | '＃' => ("a full-width mark", "type the plain one"),
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' => INVISIBLE,
            '\u{2060}'..='\u{2069}' | '\u{feff}' => INVISIBLE,
            _ if character.is_control() => INVISIBLE,
            _ => return None,
        };
        Some(Self { character, what, advice })
    }

    /// The first in `text`.
    pub fn first_in(text: &str) -> Option<Self> {
        text.chars().find_map(Self::of)
    }
}

const INVISIBLE: (&str, &str) = ("an invisible character", "delete it");
