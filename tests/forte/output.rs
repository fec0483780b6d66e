//! What ranks write reaches the user whole, in time, and in the format that was asked for.

mod files;
mod gaps;
mod room;
mod spool;
mod terminal;

use std::{
    io::{BufRead, BufReader, Read},
    thread::sleep,
    time::Duration,
};

use serde_json::Value;

use crate::support::*;

/// Requires that `lines` are `RANK N` for each rank, with N counting from 1 to `count`.
#[track_caller]
fn assert_counted(lines: impl Iterator<Item = impl AsRef<str>>, ranks: usize, count: u32) {
    let mut last = vec![0; ranks];
    for line in lines {
        let (rank, number) = line.as_ref().split_once(' ').unwrap();
        let last = &mut last[rank.parse::<usize>().unwrap()];
        *last += 1;
        assert_eq!(number.parse(), Ok(*last), "rank {rank}");
    }
    assert_eq!(last, vec![count; ranks]);
}

/// Script that writes what [`assert_counted`] expects, in 200-byte lines through a block buffer.
fn counting(count: u32) -> String {
    format!("seq -f \"$FORTE_RANK %0197.0f\" {count}")
}

/// Waits until a process has stopped writing, and returns how much it wrote.
fn wait_until_held_back(pid: u32) -> u64 {
    let written = || {
        let io = std::fs::read_to_string(format!("/proc/{pid}/io")).expect("it is held back");
        io.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok()).unwrap()
    };
    wait_for("a rank to be held back", || {
        let before = written();
        sleep(Duration::from_millis(300));
        (before > 1 << 20 && written() == before).then_some(before)
    })
}

#[test]
fn each_stream_carries_only_what_the_ranks_wrote_to_it() {
    everywhere(|site| {
        let ran = site.spread(2, "", "echo out$FORTE_RANK; echo err >&2").finish().ok();
        assert_eq!(ran.sorted_lines(), ["out0", "out1"]);
        assert_eq!(ran.stderr, "err\nerr\n");
        let merged = site.spread(1, "--merge-stderr", "echo a; echo b >&2; echo c").finish().ok();
        assert_eq!((&*merged.stdout, &*merged.stderr), ("a\nb\nc\n", ""));
    });
}

#[test]
fn no_line_is_torn_however_it_is_buffered() {
    everywhere(|site| {
        let buffered = site.spread(8, "", &counting(10_000)).finish().ok();
        assert_counted(buffered.stdout.lines(), 8, 10_000);
        let flushed = "for n in $(seq 1000); do echo $FORTE_RANK $n; done";
        assert_counted(site.spread(8, "", flushed).finish().ok().stdout.lines(), 8, 1000);
    });
}

#[test]
fn a_line_that_a_buffer_cut_is_whole_after_a_pause() {
    everywhere(|site| {
        site.write("block", "x".repeat(4096));
        let script = "if [ $FORTE_RANK = 0 ]; then cat block; touch go; sleep 0.5; echo; \
                      else until [ -e go ]; do sleep 0.02; done; sleep 0.2; echo other; fi";
        let ran = site.spread(2, "", script).finish().ok();
        assert_eq!(ran.sorted_lines(), ["other", &"x".repeat(4096)]);
    });
}

#[test]
fn ten_megabyte_lines_pass_intact_beside_each_other() {
    everywhere(|site| {
        for rank in 0..3 {
            site.write(&format!("line{rank}"), rank.to_string().repeat(10_000_000) + "\n");
        }
        let ran = site.spread(3, "", "exec cat line$FORTE_RANK").finish().ok();
        let expected = ["0", "1", "2"].map(|digit| digit.repeat(10_000_000));
        assert!(ran.sorted_lines() == expected);
    });
}

#[test]
fn binary_output_passes_intact() {
    everywhere(|site| {
        let bytes = [noise(3_000_000), vec![0; 20_000_000]].concat();
        site.write("bytes", &bytes);
        assert!(site.spread(1, "", "cat bytes").finish().ok().bytes == bytes);
    });
}

#[test]
fn prompts_and_progress_bars_appear_while_the_rank_waits() {
    everywhere(|site| {
        let script = format!(
            "printf 'name? '; {AWAIT_GO}; printf '1%%\\r'; until [ -e end ]; do sleep 0.02; done"
        );
        let running = site.spread(2, "", &script).start();
        running.wait_for_stdout("name? ", 2);

        site.write("go", "");
        running.wait_for_stdout("1%\r", 2);

        site.write("end", "");
        assert_eq!(running.finish().ok().stdout, "name? name? 1%\r1%\r");
    });
}

#[test]
fn lines_can_carry_a_tag_the_host_and_the_time() {
    everywhere(|site| {
        let tagged = site.spread(2, "--tag-output", "echo a; printf b >&2").finish().ok();
        assert_eq!(tagged.sorted_lines(), ["[1,0]<stdout>: a", "[1,1]<stdout>: a"]);
        tagged.says("[1,0]<stderr>: b\n").says("[1,1]<stderr>: b\n");

        let ran = site.spread(1, "--tag-host --timestamp-output", "echo $FORTE_NODE").finish().ok();
        let (prefix, node) = ran.stdout.trim().split_once("<stdout>: ").unwrap();
        assert!(prefix.ends_with(&format!(",0][{node}]")), "{prefix}");
        humantime::parse_rfc3339(&prefix[1..prefix.find(']').unwrap()]).unwrap();
    });
}

#[test]
fn output_can_be_json_lines_or_xml_or_some_ranks_only() {
    everywhere(|site| {
        let mut json =
            site.spread(2, "--json-output --output-ranks 1", "echo \"<$FORTE_RANK>\" >&2");
        let line: Value = json.finish().ok().json();
        assert_eq!((&line["rank"], &line["stream"]), (&1.into(), &"stderr".into()));
        assert_eq!(line["text"], "<1>\n");

        let xml = site.spread(1, "--xml", "echo '<&>'").finish().ok().stdout;
        assert!(xml.starts_with("<mpirun>\n<stdout rank=\"0\" "), "{xml}");
        assert!(xml.ends_with(">&lt;&amp;&gt;&#010;</stdout>\n</mpirun>\n"), "{xml}");
        assert_eq!(site.spread(1, "--xml", "true").finish().ok().stdout, "<mpirun>\n</mpirun>\n");
    });
}

#[test]
fn a_slow_reader_loses_nothing_and_costs_no_memory() {
    everywhere(|site| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let script = "echo $PPID > shepherd; echo $$ > pid; \
                      exec dd if=/dev/zero bs=64k count=2400 status=none";
        let running = site.spread(1, "", script).stdout(writer).start();
        let rank = wait_for("the rank", || site.read("pid").trim().parse().ok());
        // A cluster stores the output, and has no need to hold the rank back.
        if site.is_cluster() {
            site.wait_for_state(1, "succeeded");
        } else {
            wait_until_held_back(rank);
        }
        for process in [running.pid(), site.read("shepherd").trim().parse().unwrap()] {
            assert!(process_status(process, "RssAnon") < 48 << 10);
        }
        let read = std::io::copy(&mut reader.by_ref().take(2400 << 16), &mut std::io::sink());
        assert_eq!(read.unwrap(), 2400 << 16);
        assert_eq!(running.finish().ok().stderr, "");
    });
}

#[test]
fn a_remark_has_a_line_of_its_own_and_passes_every_filter() {
    let site = Site::cluster(1, 2);
    let script = "[ $FORTE_RANK = 1 ] || { printf unfinished >&2; sleep 600 > /dev/null 2>&1 & }";
    site.run("-n 2", script).finish().ok().says("unfinished\nforte: on node1");
    site.forte("logs 1 --rank 1").finish().ok().says("sleep");
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    everywhere(|site| {
        let (reader, writer) = std::io::pipe().unwrap();
        let running = site.spread(2, "", "exec yes $$").stdout(writer).start();
        let rank = BufReader::new(reader).lines().next().unwrap().unwrap().parse().unwrap();
        assert_eq!(running.finish().exits(141).stderr, "");
        wait_until("the rank to go", || !is_alive(rank));
    });
}
