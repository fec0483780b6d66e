//! PMI-1's lines of `key=value` fields.

use bytes::{Bytes, BytesMut};

use crate::pmi::service::Violation;

/// The longest command. Only a spawn, which has a line for each argument, comes close.
const MAX_COMMAND_BYTES: usize = 1 << 20;
const MAX_LINE_BYTES: usize = 64 << 10;

/// A command's fields, in order. Values keep their backslashes, so they go back as they came.
#[derive(Debug, PartialEq)]
pub(in crate::pmi) struct Command(Vec<(Bytes, Bytes)>);

impl Command {
    pub fn field(&self, name: &str) -> Option<&Bytes> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.field(name)?).ok()
    }

    pub fn number<N: std::str::FromStr>(&self, name: &str) -> Option<N> {
        self.text(name)?.parse().ok()
    }

    /// The values of the fields whose names are `prefix` and a number.
    pub fn numbered(&self, prefix: &str) -> impl Iterator<Item = &Bytes> {
        let is_numbered = move |key: &Bytes| {
            key.strip_prefix(prefix.as_bytes()).is_some_and(|it| it.iter().all(u8::is_ascii_digit))
        };
        self.0.iter().filter(move |(key, _)| is_numbered(key)).map(|(_, value)| value)
    }
}

/// What a rank has sent.
#[derive(Debug, PartialEq)]
pub(in crate::pmi) enum Request {
    Line(Command),
    /// One command for each program.
    Spawn(Vec<Command>),
}

/// Cuts a stream into requests.
#[derive(Default)]
pub(in crate::pmi) struct Parser {
    /// The programs of a spawn that are complete, and the fields of the one that is not.
    programs: Vec<Command>,
    fields: Vec<(Bytes, Bytes)>,
    spawn_bytes: usize,
}

impl Parser {
    /// Takes the next whole request off `input`, if there is one.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Request>, Violation> {
        loop {
            let end = memchr::memchr(b'\n', input);
            if end.unwrap_or(input.len()) > MAX_LINE_BYTES {
                return Err(Violation);
            }
            let Some(end) = end else { return Ok(None) };
            // A copy, so that a stored value does not keep the whole input buffer alive.
            let line = Bytes::copy_from_slice(&input.split_to(end + 1)[..end]);
            if self.spawn_bytes == 0 && !line.starts_with(b"mcmd=") {
                return Ok(Some(Request::Line(split_line(line))));
            }
            self.spawn_bytes += end + 1;
            if self.spawn_bytes > MAX_COMMAND_BYTES {
                return Err(Violation);
            }
            if line != "endcmd" {
                self.fields.push(split_field(line));
                continue;
            }
            let program = Command(std::mem::take(&mut self.fields));
            let total = program.number("totspawns").unwrap_or(0);
            self.programs.push(program);
            if self.programs.len() >= total {
                return Ok(Some(Request::Spawn(std::mem::take(self).programs)));
            }
        }
    }
}

fn split_line(mut line: Bytes) -> Command {
    let mut fields = Vec::new();
    while !line.is_empty() {
        // MPICH does not escape the spaces in an abort's message, which comes last.
        let mut escaped = false;
        let space = line.iter().position(|&byte| {
            let ends = byte == b' ' && !escaped;
            escaped = byte == b'\\' && !escaped;
            ends
        });
        let end = space.filter(|_| !line.starts_with(b"message=")).unwrap_or(line.len());
        fields.push(split_field(line.slice(..end)));
        line = line.slice(line.len().min(end + 1)..);
    }
    Command(fields)
}

fn split_field(field: Bytes) -> (Bytes, Bytes) {
    match memchr::memchr(b'=', &field) {
        Some(equals) => (field.slice(..equals), field.slice(equals + 1..)),
        None => (field, Bytes::new()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pmi::seeded;

    fn parse(pieces: &[&[u8]]) -> Result<Vec<Request>, Violation> {
        let (mut parser, mut input, mut requests) = (Parser::default(), BytesMut::new(), vec![]);
        for piece in pieces {
            input.extend_from_slice(piece);
            while let Some(request) = parser.next(&mut input)? {
                requests.push(request);
            }
        }
        Ok(requests)
    }

    #[test]
    fn values_keep_their_equals_signs_and_escaped_spaces() {
        let requests = parse(&[b"cmd=put  key=a=b value=c\\ d message=e f=g\n"]).unwrap();
        let [Request::Line(put)] = requests.as_slice() else { panic!("{requests:?}") };
        let fields = ["key", "value", "message"].map(|name| put.text(name).unwrap());
        assert_eq!(fields, ["a=b", "c\\ d", "e f=g"]);
    }

    #[test]
    fn a_spawn_ends_with_its_last_program() {
        let program = b"mcmd=spawn\ntotspawns=2\nargcnt=2\narg1=a b\narg2=\nendcmd\n";
        assert_eq!(parse(&[program]), Ok(vec![]));
        let requests = parse(&[program, program]).unwrap();
        let [Request::Spawn(programs)] = requests.as_slice() else { panic!("{requests:?}") };
        assert_eq!(programs[1].numbered("arg").collect::<Vec<_>>(), ["a b", ""]);
    }

    #[test]
    fn endless_lines_and_spawns_are_refused() {
        assert_eq!(parse(&[&[b'x'; MAX_LINE_BYTES + 1]]), Err(Violation));
        assert_eq!(parse(&[b"mcmd=spawn\n", &b"arg=x\n".repeat(200_000)]), Err(Violation));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn requests_do_not_depend_on_how_the_stream_is_cut(
            stream in r"(mcmd=|cmd=|endcmd\n|totspawns=2\n|message=|[a= \\\n]){0,40}",
            cut: prop::sample::Index,
        ) {
            let (head, tail) = stream.as_bytes().split_at(cut.index(stream.len() + 1));
            prop_assert_eq!(parse(&[head, tail]), parse(&[stream.as_bytes()]));
        }
    }
}
