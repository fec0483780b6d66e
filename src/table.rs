//! Aligned tables. Whatever a cell holds stays text: it cannot move the cursor or restyle a screen.

use std::{
    fmt::{self, Display, Write},
    io::IsTerminal,
};

use anstyle::{AnsiColor, Style};
use forte_statemachine::Span;
use unicode_width::UnicodeWidthStr;

/// Rows of `N` cells under a header. Colour is used only on a terminal.
pub struct Table<const N: usize>(Grid);

impl<const N: usize> Table<N> {
    pub fn new(header: [&str; N]) -> Self {
        Self(Grid::new(&header))
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.0.add(&cells);
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.write(f)
    }
}

/// A table of any width. Its cells share one string, since a map may have a million rows.
struct Grid {
    /// Each cell, followed by a line break, which no cell can hold.
    cells: String,
    widths: Vec<usize>,
    state_column: Option<usize>,
    colour: bool,
}

impl Grid {
    fn new(header: &[&str]) -> Self {
        Self {
            cells: header.join("\n") + "\n",
            widths: header.iter().map(|name| name.width()).collect(),
            state_column: header.iter().position(|&name| name == "STATE"),
            colour: std::io::stdout().is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        }
    }

    fn add(&mut self, row: &[&dyn Display]) {
        for (cell, widest) in row.iter().zip(&mut self.widths) {
            let cell = plain(&cell.to_string());
            *widest = cell.width().max(*widest);
            self.cells.extend([&cell, "\n"]);
        }
    }

    fn style(&self, is_header: bool, column: usize, cell: &str) -> Style {
        match cell {
            _ if !self.colour => Style::new(),
            _ if is_header => Style::new().bold(),
            _ if self.state_column != Some(column) => Style::new(),
            "succeeded" | "open" | "up" | "leader" | "ok" => AnsiColor::Green.on_default(),
            "failed" | "lost" | "down" => AnsiColor::Red.on_default(),
            "running" | "follower" | "exited" => Style::new(),
            _ => AnsiColor::Yellow.on_default(),
        }
    }

    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (columns, mut line) = (self.widths.len(), String::new());
        for (index, cell) in self.cells.lines().enumerate() {
            let column = index % columns;
            let style = self.style(index < columns, column, cell);
            write!(line, "{style}{cell}{style:#}")?;
            if column + 1 < columns {
                line.extend(std::iter::repeat_n(' ', self.widths[column] - cell.width() + 2));
            } else {
                writeln!(f, "{}", line.trim_end())?;
                line.clear();
            }
        }
        Ok(())
    }
}

/// A cell that may have no value.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn plural(noun: &str, count: usize) -> String {
    format!("{noun}{}", if count == 1 { "" } else { "s" })
}

/// A length of time in its two largest units, such as `3h 12m`.
pub fn brief(span: Span) -> String {
    let millis = span.as_millis();
    let rounded = Span::from_millis(if millis < 1000 { millis } else { millis - millis % 1000 });
    rounded.to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// One line of text, with control characters and direction overrides spelled out.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Like [`plain`], but keeps line breaks and indentation.
pub fn plain_lines(text: &str) -> String {
    text.lines().map(|line| plain(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uncoloured<const N: usize>(header: [&str; N]) -> Table<N> {
        Table(Grid { colour: false, ..Grid::new(&header) })
    }

    #[test]
    fn columns_line_up_by_width_on_screen() {
        let mut table = uncoloured(["NAME", "N"]);
        table.row([&"日本語", &1]);
        table.row([&"a", &22]);
        assert_eq!(table.to_string(), "NAME    N\n日本語  1\na       22\n");
    }

    #[test]
    fn a_cell_cannot_carry_an_escape_or_a_line_break() {
        let mut table = uncoloured(["NAME"]);
        table.row([&"\x1b[2J\u{9b}a\nb\u{202e}"]);
        assert_eq!(table.to_string(), "NAME\n\\u{1b}[2J\\u{9b}a\\nb\\u{202e}\n");
    }
}
