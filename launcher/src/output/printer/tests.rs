use std::{
    fs::File,
    io::{Seek, read_to_string},
    time::{Duration, SystemTime},
};

use forte_statemachine::{Attempt, JobId};

use super::*;

fn piece(rank: u32, bytes: &[u8], continues: bool) -> Entry {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(1500);
    let bytes = Bytes::copy_from_slice(bytes);
    let (rank, stream) = (Rank(rank), Stream::Stdout);
    Entry::Text(Text { rank, stream, time, bytes, continues, is_remark: false })
}

fn text(rank: u32, bytes: &[u8]) -> Entry {
    piece(rank, bytes, false)
}

fn printed(format: Format, entries: Vec<Entry>) -> [String; 2] {
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [stdout, stderr] = files.each_ref().map(|file| file.try_clone().unwrap());
    let origin = Origin { job: JobId(7), attempt: Attempt(0), node: "a<b".into() };
    let mut printer = Printer::new(format, stdout, stderr);
    printer.print(&Batch { origin, entries, next: 0, last: true }).unwrap();
    printer.finish().unwrap();
    files.map(|mut file: File| file.rewind().and_then(|()| read_to_string(file)).unwrap())
}

#[test]
fn a_long_line_waits_for_its_end() {
    let entries = vec![piece(0, b"lo", true), text(1, b"short\n"), text(0, b"ng\n")];
    assert_eq!(printed(Format::default(), entries)[0], "short\nlong\n");
}

#[test]
fn a_long_line_that_never_ends_is_still_shown() {
    assert_eq!(printed(Format::default(), vec![piece(0, b"cut", true)])[0], "cut");
}

#[test]
fn a_tag_is_written_once_a_line_and_never_covers_another_rank() {
    let format = Format { tag: true, ..Format::default() };
    let entries = vec![text(0, b"1%\r"), text(0, b"2%\r"), text(1, b"a\nb\n"), text(0, b"3%")];
    let expected =
        "[7,0]<stdout>: 1%\r2%\r\n[7,1]<stdout>: a\n[7,1]<stdout>: b\n[7,0]<stdout>: 3%\n";
    assert_eq!(printed(format, entries)[0], expected);
}

#[test]
fn a_prefix_can_hold_the_time_and_the_host() {
    let format = Format { host: true, timestamp: true, ..Format::default() };
    let expected = "[1970-01-01T00:00:01.500Z][7,2][a<b]<stdout>: x\n";
    assert_eq!(printed(format, vec![text(2, b"x\n")])[0], expected);
}

#[test]
fn json_lines_keep_every_byte() {
    let format = Format { style: Style::JsonLines, ..Format::default() };
    let [stdout, _] = printed(format, vec![text(0, b"a\n\xff\n"), Entry::Gap(Gap::Expired)]);
    let objects: Vec<serde_json::Value> =
        stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(objects[0]["text"], "a\n");
    assert_eq!(objects[1]["base64"], "/wo=");
    assert_eq!(objects[2]["gap"]["reason"], "expired");
}

#[test]
fn xml_escapes_markup_and_encodes_what_it_cannot_hold() {
    let format = Format { style: Style::Xml, ..Format::default() };
    let attributes =
        r#"rank="0" job="7" attempt="0" node="a&lt;b" time="1970-01-01T00:00:01.500Z""#;
    let expected = format!(
        "<mpirun>\n<stdout {attributes}>&lt;&amp;&#010;</stdout>\n\
         <stdout {attributes} encoding=\"base64\">Gw==</stdout>\n</mpirun>\n"
    );
    assert_eq!(printed(format, vec![text(0, b"<&\n\x1b")])[0], expected);
}

#[test]
fn a_gap_is_told_on_stderr_alone() {
    let [stdout, stderr] =
        printed(Format::default(), vec![Entry::Gap(Gap::Overwritten { bytes: 9 })]);
    assert_eq!(stdout, "");
    assert!(stderr.starts_with("forte: output of job 7 on a<b: about 9 bytes"), "{stderr}");
}
