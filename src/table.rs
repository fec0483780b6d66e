//! Aligned tables. Whatever a cell holds stays text: it cannot move the cursor or restyle a screen.

use std::{
    fmt::{self, Display},
    io::IsTerminal,
};

use anstyle::{AnsiColor, Style};
use forte_statemachine::Span;
use unicode_width::UnicodeWidthStr;

/// Rows under a header. Colour is used only on a terminal.
pub struct Table<const N: usize> {
    rows: Vec<[String; N]>,
    colour: bool,
}

impl<const N: usize> Table<N> {
    pub fn new(header: [&str; N]) -> Self {
        let colour = std::io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { rows: vec![header.map(str::to_owned)], colour }
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.rows.push(cells.map(|cell| plain(&cell.to_string())));
    }

    fn style(&self, row: usize, column: usize) -> Style {
        match (self.colour, row, self.rows[0][column].as_str()) {
            (true, 0, _) => Style::new().bold(),
            (true, _, "STATE") => match self.rows[row][column].as_str() {
                "succeeded" | "open" | "up" | "leader" | "ok" => AnsiColor::Green.on_default(),
                "failed" | "lost" | "down" => AnsiColor::Red.on_default(),
                "running" | "follower" | "exited" => Style::new(),
                _ => AnsiColor::Yellow.on_default(),
            },
            _ => Style::new(),
        }
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: [usize; N] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0)
        });
        for (index, row) in self.rows.iter().enumerate() {
            let mut line = String::new();
            for (column, cell) in row.iter().enumerate() {
                let style = self.style(index, column);
                line += &format!("{style}{cell}{style:#}");
                line += &" ".repeat(widths[column] - cell.width() + 2);
            }
            writeln!(f, "{}", line.trim_end())?;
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
        Table { colour: false, ..Table::new(header) }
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
