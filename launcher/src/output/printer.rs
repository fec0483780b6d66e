//! Writes a job's output to a pair of streams.
//!
//! Nodes send whole lines, so that writing entries one after another tears none. The exceptions
//! are long lines, which come in pieces and are joined here, and unfinished ones such as prompts,
//! which are shown as they come.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufWriter, Write},
    os::fd::{AsFd, BorrowedFd},
};

use bytes::Bytes;
use forte_statemachine::Rank;
use futures_util::{Stream as Batches, StreamExt};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use serde::Serialize;

use super::{
    Batch, Entry, Format, Gap, JsonText, MissingOutput, Origin, Stream, Style, Text, check_writes,
    format::{xml_gap, xml_text},
};

/// The longest line that is sure to be written in one piece.
const LINE_BYTES: usize = 16 << 20;

/// The most that waits here for the rest of its line, over all ranks.
const WAITING_BYTES: usize = 128 << 20;

/// Smaller entries are gathered into one write; larger ones are written from where they are.
const GATHER_BYTES: usize = 32 << 10;

/// Why [`Printer::print_all`] stopped early, or did not print everything.
#[derive(Debug, thiserror::Error)]
pub enum PrintError<E> {
    /// The output could not be fetched.
    #[error(transparent)]
    Read(E),
    /// It could not be written. A closed pipe is [`io::ErrorKind::BrokenPipe`].
    #[error("cannot write the job's output: {0}")]
    Write(#[from] io::Error),
    /// All that there is was printed, but it has gaps, each of which was named in its place.
    #[error("some of the job's output is missing")]
    Incomplete,
}

type Author = (Origin, Rank, Stream);

/// Renders batches in a [`Format`].
pub struct Printer {
    format: Format,
    sinks: [Sink; 2],
    /// The start of the document has been written.
    begun: bool,
    /// The pieces so far of each long line.
    waiting: BTreeMap<Author, (Text, Vec<u8>)>,
    waiting_bytes: usize,
    /// Authors whose current line was too long to join, and passes straight through.
    overlong: BTreeSet<Author>,
    incomplete: bool,
}

/// A file, pipe or terminal to print to.
pub trait Destination: Write + AsFd + Send + 'static {}

impl<T: Write + AsFd + Send + 'static> Destination for T {}

struct Sink {
    writer: BufWriter<Box<dyn Destination>>,
    /// Whose prefixed line is unfinished.
    open: Option<Author>,
    /// The last text without a prefix was a rank's, and did not end its line.
    unfinished: bool,
}

impl Printer {
    /// Prints to this process's standard output and standard error.
    pub fn stdio(format: Format) -> Self {
        Self::new(format, Unbuffered(rustix::stdio::stdout()), Unbuffered(rustix::stdio::stderr()))
    }

    /// Prints to any pair of writers.
    pub fn new(format: Format, stdout: impl Destination, stderr: impl Destination) -> Self {
        let writers: [Box<dyn Destination>; 2] = [Box::new(stdout), Box::new(stderr)];
        let sink = |writer| Sink {
            writer: BufWriter::with_capacity(GATHER_BYTES, writer),
            open: None,
            unfinished: false,
        };
        Self {
            format,
            sinks: writers.map(sink),
            begun: false,
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            overlong: BTreeSet::new(),
            incomplete: false,
        }
    }

    /// Prints `batches` to their end. Writes happen on a blocking thread, so a slow reader stalls
    /// only this future, and one batch is fetched while the one before it is written.
    pub async fn print_all<E>(
        mut self,
        batches: impl Batches<Item = Result<Batch, E>>,
    ) -> Result<(), PrintError<E>> {
        let mut batches = std::pin::pin!(batches.filter(|batch| {
            std::future::ready(!matches!(batch, Ok(batch) if batch.entries.is_empty()))
        }));
        let mut next = batches.next().await;
        let outcome = loop {
            let batch = match next {
                Some(Ok(batch)) => batch,
                Some(Err(error)) => break Err(PrintError::Read(error)),
                None if self.incomplete => break Err(PrintError::Incomplete),
                None => break Ok(()),
            };
            let printing = self.off_thread(move |printer| printer.print(&batch));
            (self, next) = tokio::try_join!(printing, async { Ok(batches.next().await) })?;
        };
        let unfinished = self.format.style == Style::Xml
            || !self.waiting.is_empty()
            || self.sinks.iter().any(|sink| sink.open.is_some());
        if unfinished {
            self = self.off_thread(Self::finish).await?;
        }
        for sink in self.sinks.iter().filter(|_| self.begun) {
            check_writes(sink.writer.get_ref().as_fd())?;
        }
        outcome
    }

    async fn off_thread(
        mut self,
        work: impl FnOnce(&mut Self) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        tokio::task::spawn_blocking(move || work(&mut self).map(|()| self)).await?
    }

    fn print(&mut self, batch: &Batch) -> io::Result<()> {
        self.begin()?;
        for entry in &batch.entries {
            match entry {
                Entry::Text(text) => self.join(&batch.origin, text)?,
                Entry::Gap(gap) => self.write_gap(&batch.origin, gap)?,
            }
        }
        self.flush()
    }

    fn finish(&mut self) -> io::Result<()> {
        self.begin()?;
        for ((origin, ..), (first, line)) in std::mem::take(&mut self.waiting) {
            self.write_text(&origin, &Text { bytes: line.into(), ..first })?;
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.sink(stream)?.end_line()?;
        }
        if self.format.style == Style::Xml {
            self.sink(Stream::Stdout)?.writer.write_all(b"</mpirun>\n")?;
        }
        self.flush()
    }

    fn begin(&mut self) -> io::Result<()> {
        if !std::mem::replace(&mut self.begun, true) && self.format.style == Style::Xml {
            self.sink(Stream::Stdout)?.writer.write_all(b"<mpirun>\n")?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sinks.iter_mut().try_for_each(|sink| sink.writer.flush())
    }

    /// The sink for `stream`. The other is flushed first, since both may be one file.
    fn sink(&mut self, stream: Stream) -> io::Result<&mut Sink> {
        self.sinks[1 - stream as usize].writer.flush()?;
        Ok(&mut self.sinks[stream as usize])
    }

    /// Writes `text`, unless it is a piece of a long line, which waits for the rest.
    fn join(&mut self, origin: &Origin, text: &Text) -> io::Result<()> {
        let is_plain = !text.continues && self.waiting.is_empty() && self.overlong.is_empty();
        if is_plain || text.is_remark {
            return self.write_text(origin, text);
        }
        let author = (origin.clone(), text.rank, text.stream);
        if !text.continues {
            self.overlong.remove(&author);
        }
        let fresh = || (Text { bytes: Bytes::new(), ..*text }, Vec::new());
        let (first, mut line) = self.waiting.remove(&author).unwrap_or_else(fresh);
        self.waiting_bytes -= line.len();
        line.extend_from_slice(&text.bytes);
        if text.continues && !self.overlong.contains(&author) {
            if line.len() <= LINE_BYTES && self.waiting_bytes + line.len() <= WAITING_BYTES {
                self.waiting_bytes += line.len();
                self.waiting.insert(author, (first, line));
                return Ok(());
            }
            self.overlong.insert(author);
        }
        self.write_text(origin, &Text { bytes: line.into(), ..first })
    }

    fn write_text(&mut self, origin: &Origin, text: &Text) -> io::Result<()> {
        let format = self.format;
        let own_stream = format.style == Style::Text && !format.merge_stderr;
        let sink = self.sink(if own_stream { text.stream } else { Stream::Stdout })?;
        if text.is_remark {
            sink.start_own_line()?;
        }
        let mut lines = lines(&text.bytes);
        match format.style {
            Style::JsonLines => {
                lines.try_for_each(|line| sink.write_json(&JsonText::new(origin, text, line)))
            }
            Style::Xml => lines.try_for_each(|line| {
                sink.writer.write_all(xml_text(origin, text, line).as_bytes())
            }),
            Style::Text => match format.prefix(origin, text).as_bytes() {
                [] => {
                    if let Some(&last) = text.bytes.last() {
                        sink.unfinished = last != b'\n' && !text.is_remark;
                    }
                    sink.writer.write_all(&text.bytes)
                }
                prefix => {
                    let author = (origin.clone(), text.rank, text.stream);
                    lines.try_for_each(|line| sink.write_prefixed(&author, prefix, line))
                }
            },
        }
    }

    fn write_gap(&mut self, origin: &Origin, gap: &Gap) -> io::Result<()> {
        self.incomplete |= gap.is_failure();
        let missing = MissingOutput { origin: origin.clone(), gap: gap.clone() };
        match self.format.style {
            Style::JsonLines => self.sink(Stream::Stdout)?.write_json(&missing),
            Style::Xml => {
                self.sink(Stream::Stdout)?.writer.write_all(xml_gap(origin, gap).as_bytes())
            }
            Style::Text => {
                let sink = self.sink(Stream::Stderr)?;
                sink.start_own_line()?;
                writeln!(sink.writer, "forte: {missing}")
            }
        }
    }
}

impl Sink {
    fn write_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.writer, value)?;
        self.writer.write_all(b"\n")
    }

    /// Goes on with `author`'s unfinished line, or starts a new one so that no text stands behind
    /// another rank's prefix.
    fn write_prefixed(&mut self, author: &Author, prefix: &[u8], line: &[u8]) -> io::Result<()> {
        if self.open.as_ref() != Some(author) {
            self.end_line()?;
            self.writer.write_all(prefix)?;
        }
        self.open = (!line.ends_with(b"\n")).then(|| author.clone());
        self.writer.write_all(line)
    }

    /// Makes sure that a message of Forte's does not go on from a rank's text.
    fn start_own_line(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.unfinished) {
            self.writer.write_all(b"\n")?;
        }
        self.end_line()
    }

    fn end_line(&mut self) -> io::Result<()> {
        self.open.take().map_or(Ok(()), |_| self.writer.write_all(b"\n"))
    }
}

/// Splits after each newline, much faster than `split_inclusive` does.
fn lines(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |newline| newline + 1);
        bytes.split_off(..end).filter(|line| !line.is_empty())
    })
}

/// A standard stream without the standard library's line buffer, which would copy and split
/// every write. It also waits where another process has made the stream non-blocking.
struct Unbuffered(BorrowedFd<'static>);

impl AsFd for Unbuffered {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0
    }
}

impl Write for Unbuffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(self.0, bytes) {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?,
                written => return Ok(written?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
