//! The options for a job's programs, output, ending, start-up and debugging.

use std::{num::NonZeroUsize, ops::RangeInclusive};

use forte_launcher::output::Style;
use forte_statemachine::{AutoPty, JobId, Rank, RankSet, Span, Stdin, Step, placement::MAX_RANKS};

use super::{Applied, BadValue, Draft, Opt, Values, directives, expected, opt, set};

#[rustfmt::skip]
pub const PROGRAMS: &[Opt] = &[
    opt("n np c", "N", "How many ranks run this program [default: one for each slot]", ranks),
    opt("app configfile", "FILE", "Read the programs and their options from FILE, one a line",
        |d, v| set(&mut d.app_file, v.path()?)),
    opt("name job-name", "NAME", "A name for the job",
        |d, v| set(&mut d.spec.name, v.text()?.to_owned())),
    opt("app-name", "NAME", "A name for this program",
        |d, v| set(&mut d.program.app.name, v.text()?.to_owned())),
    opt("wdir wd", "DIR", "Where this program starts [default: the current directory]",
        |d, v| set(&mut d.program.app.cwd, Some(v.path()?.into()))),
];

#[rustfmt::skip]
pub const OUTPUT: &[Opt] = &[
    opt("stdin", "RANK|all|none", "Who reads standard input [default: 0]", stdin),
    opt("tag-output l prepend-rank", "", "Start each line with [JOB,RANK]<stdout>:",
        |d, _| set(&mut d.client.format.tag, true)),
    opt("tag-host", "", "Tag each line with its node too",
        |d, _| set(&mut d.client.format.host, true)),
    opt("timestamp-output", "", "Start each line with the time",
        |d, _| set(&mut d.client.format.timestamp, true)),
    opt("json-output", "", "Write the output as JSON Lines",
        |d, _| set(&mut d.client.format.style, Style::JsonLines)),
    opt("xml", "", "Write the output as XML",
        |d, _| set(&mut d.client.format.style, Style::Xml)),
    opt("xml-file", "FILE", "Write the output as XML to FILE", |d, v| {
        d.client.format.style = Style::Xml;
        set(&mut d.client.output_file, v.path()?)
    }),
    opt("output-ranks", "RANKS", "Show only these ranks' output",
        |d, v| set(&mut d.client.output_ranks, v.parse::<RankSet>()?)),
    opt("output-filename output-directory", "DIR", "Also write each rank's output under DIR, on its node",
        |d, v| set(&mut d.spec.io.output_filename, Some(v.path()?.into()))),
    opt("merge-stderr-to-stdout merge-stderr", "", "Send the ranks' stderr to their stdout",
        |d, _| set(&mut d.spec.io.merge_stderr, true)),
    opt("pty", "", "Give each rank a pseudo-terminal as its stdout",
        |d, _| set(&mut d.spec.io.pty, true)),
    opt("no-pty", "", "Give even Open MPI programs a pipe: faster, but buffers lines",
        |d, _| set(&mut d.spec.io.auto_pty, AutoPty::Never)),
    opt("output", "LIST", "Any of tag, tag-detailed, timestamp, xml, merge and dir=DIR", |d, v| {
        let known = [
            ("tag rank", "tag-output"),
            ("tag-detailed tag-fullname", "tag-host"),
            ("timestamp", "timestamp-output"),
            ("xml", "xml"),
            ("merge merge-stderr-to-stdout", "merge-stderr"),
            ("dir directory file filename", "output-filename"),
        ];
        directives(d, v.text()?, &known, "one of tag, tag-detailed, timestamp, xml, merge, dir")
    }),
];

#[rustfmt::skip]
pub const ENDING: &[Opt] = &[
    opt("timeout", "DURATION", "Stop the job after this long, with status 124",
        |d, v| set(&mut d.spec.ending.timeout, limit(v)?)),
    opt("startup-timeout spawn-timeout", "DURATION", "Stop the job if it takes this long to start",
        |d, v| set(&mut d.spec.ending.startup_timeout, limit(v)?)),
    opt("grace", "DURATION", "The time from the stop signal to SIGKILL [default: 10]",
        |d, v| set(&mut d.spec.ending.grace, v.parse::<Span>()?)),
    opt("stop-signal term-signal", "SIGNAL", "The signal that asks ranks to stop [default: TERM]",
        |d, v| set(&mut d.spec.ending.signal, v.parse::<forte_statemachine::Signal>()?)),
    opt("keep-going disable-auto-cleanup", "", "Let the other ranks finish after one fails",
        |d, _| set(&mut d.spec.ending.keep_going, true)),
    opt("child-timeout", "DURATION", "How long child jobs may outlive this one, which then fails",
        |d, v| set(&mut d.spec.ending.child_timeout, Some(v.parse::<Span>()?))),
    opt("report-child-jobs-separately", "", "A failed child job does not fail this one",
        |d, _| set(&mut d.spec.ending.children_separately, true)),
    opt("max-restarts", "N", "Restart the whole job up to N times",
        |d, v| set(&mut d.spec.recovery.max_restarts, v.number()?)),
    opt("max-local-restarts", "N", "Restart a failed rank of this program in place up to N times",
        |d, v| set(&mut d.program.app.restart.max_local, v.number()?)),
    opt("max-global-restarts", "N", "Then move it to another node up to N times",
        |d, v| set(&mut d.program.app.restart.max_global, v.number()?)),
    opt("continuous", "", "Restart this program's ranks even after a clean exit",
        |d, _| set(&mut d.program.app.restart.continuous, true)),
    opt("constrain", "", "Restart only on the listed hosts",
        |d, _| set(&mut d.spec.recovery.constrain, true)),
    opt("restart-backoff", "DURATION", "The wait before a restart, which doubles [default: 100ms]",
        |d, v| set(&mut d.spec.recovery.backoff, v.parse::<Span>()?)),
    opt("lease", "DURATION", "How long movable ranks run without the servers [default: 30]",
        |d, v| set(&mut d.spec.recovery.lease, v.parse::<Span>()?)),
    opt("progress-timeout", "DURATION", "Fail a rank that shows no progress for this long",
        |d, v| set(&mut d.spec.recovery.progress_timeout, limit(v)?)),
    opt("memory-limit", "SIZE", "Fail a rank that holds more memory, as in 512M or 2G",
        |d, v| set(&mut d.spec.recovery.memory_limit, bytes(v.text()?)?)),
    opt("runtime-options rtos", "LIST", "Open MPI 5's form of --timeout and others: timeout=60,...", |d, v| {
        let same = ["timeout", "spawn-timeout", "max-restarts", "continuous", "stop-on-exec",
            "get-stack-traces", "report-child-jobs-separately", "output-proctable", "show-progress"];
        let mut known = Vec::from(same.map(|name| (name, name)));
        known.extend([("donotlaunch", "dry-run"), ("recoverable", "keep-going")]);
        directives(d, v.text()?, &known, "a supported runtime option")
    }),
];

#[rustfmt::skip]
pub const CLUSTER: &[Opt] = &[
    opt("cluster", "DIR", "Run on this cluster [default: $FORTE_CLUSTER, or standalone]",
        |d, v| set(&mut d.client.context.cluster, v.path()?)),
    opt("replicated", "DIR", "Start a cluster in DIR on the job's hosts, for this job only",
        |d, v| set(&mut d.client.replicated, v.path()?)),
    opt("detach", "", "Print the job's id and return",
        |d, _| set(&mut d.client.detach, true)),
    opt("hold", "GATE", "Keep this gate shut until it is released from outside", |d, v| {
        d.spec.hold.push(v.parse()?);
        Ok(())
    }),
    opt("stop-after", "STEP", "Wait after create, allocate, map, launch or terminate", stop_after),
    opt("ssh-command launcher-exec bootstrap-exec", "COMMAND", "Use COMMAND in place of ssh",
        |d, v| set(&mut d.client.start.ssh_command, v.text()?.to_owned())),
    opt("ssh-args", "ARGS", "More arguments for ssh",
        |d, v| set(&mut d.ssh_args, v.text()?.to_owned())),
    opt("starter launcher bootstrap", "NAME", "Start other hosts by local, ssh or slurm", |d, v| {
        let name = match v.text()? { "fork" => "local", "rsh" => "ssh", name => name };
        set(&mut d.client.start.starter, name.to_owned())
    }),
    opt("fan-out", "N", "How many hosts each host starts over ssh",
        |d, v| set(&mut d.client.start.fan_out, NonZeroUsize::new(v.count()? as usize))),
    opt("no-tree-spawn", "", "Start every host from this one",
        |d, _| set(&mut d.client.start.no_tree, true)),
    opt("interface iface", "NAME|SUBNET", "The network interface that other hosts connect to",
        |d, v| set(&mut d.client.start.interface, Some(v.parse()?))),
    opt("ports", "FIRST-LAST", "The ports to listen on",
        |d, v| set(&mut d.client.start.ports, port_range(v.text()?)?)),
    opt("preload-binary s", "", "Copy the programs to the nodes",
        |d, _| set(&mut d.client.preload.binary, true)),
    opt("preload-libs", "", "Copy their shared libraries too",
        |d, _| set(&mut d.client.preload.libs, true)),
    opt("preload-files", "FILES", "Copy these files, separated by commas, to the nodes", |d, v| {
        d.client.preload.files.extend(v.text()?.split(',').map(Into::into));
        Ok(())
    }),
    opt("preload-files-src-dir", "DIR", "Where those files are",
        |d, v| set(&mut d.client.preload.source_dir, v.path()?)),
    opt("preload-files-dest-dir", "DIR", "Where they go",
        |d, v| set(&mut d.client.preload.destination_dir, v.path()?)),
];

#[rustfmt::skip]
pub const DEBUGGING: &[Opt] = &[
    opt("dry-run do-not-launch", "", "Print the map, and start nothing",
        |d, _| set(&mut d.client.dry_run, true)),
    opt("topology", "TEXT", "For a dry run: each node's hardware, as \"package:2 core:4 pu:1\"",
        |d, v| set(&mut d.client.topology, std::sync::Arc::new(v.text()?.parse()?))),
    opt("display-map display-devel-map", "", "Show where each rank goes",
        |d, _| set(&mut d.client.display.map, true)),
    opt("report-bindings", "", "Show each rank's CPUs",
        |d, _| set(&mut d.client.display.bindings, true)),
    opt("display-allocation display-devel-allocation", "", "Show the hosts and their slots",
        |d, _| set(&mut d.client.display.allocation, true)),
    opt("display", "LIST", "Any of map, bind and allocation", |d, v| {
        let known = [
            ("map map-devel", "display-map"),
            ("bind binding bindings", "report-bindings"),
            ("alloc allocation", "display-allocation"),
        ];
        directives(d, v.text()?, &known, "one of map, bind and allocation")
    }),
    opt("output-proctable", "", "List each rank's node, program and pid",
        |d, _| set(&mut d.client.proctable, true)),
    opt("stop-on-exec stop-at-start", "", "Hold each rank for a debugger, until SIGCONT",
        |d, _| set(&mut d.spec.debug.stop_at_start, true)),
    opt("xterm", "RANKS|all", "Run these ranks in a window each; a final ! keeps it open", xterm),
    opt("get-stack-traces", "", "On a timeout, collect each rank's stack through gdb",
        |d, _| set(&mut d.spec.debug.stacks_on_timeout, true)),
    opt("beside", "JOB", "Run once on each node of a running job, taking no slot", |d, v| {
        d.spec.beside = true;
        set(&mut d.spec.parent, v.text()?.parse::<JobId>().map_err(|_| expected(v.raw(), "a job's id"))?)
    }),
    opt("timing", "", "Say where the launch's time went",
        |d, _| set(&mut d.client.timing, crate::run::Timing::started())),
    opt("show-progress", "", "Show a slow launch's progress even off a terminal",
        |d, _| set(&mut d.client.start.progress, true)),
    opt("debug-daemons leave-session-attached", "", "Show what the other hosts' agents print",
        |d, _| set(&mut d.client.start.debug, true)),
    opt("report-pid", "FILE|-|+", "Write this process's id to FILE, stdout or stderr",
        |d, v| set(&mut d.client.report_pid, v.path()?)),
];

#[rustfmt::skip]
pub const GENERAL: &[Opt] = &[
    opt("json", "", "Print a dry run, a detached job or a refusal as JSON",
        |d, _| set(&mut d.client.context.json, true)),
    opt("quiet q", "", "Leave out Forte's own messages",
        |d, _| set(&mut d.client.quiet, true)),
    opt("verbose v", "", "Say what is set for the ranks",
        |d, _| set(&mut d.spec.verbose, true)),
    opt("allow-run-as-root hetero-nodes noprefix disable-x disable-recovery", "",
        "Accepted, since Forte always behaves so", |_, _| Ok(())),
    opt("help h", "", "Print this help", |_, _| Ok(())),
    opt("version V", "", "Print the version", |_, _| Ok(())),
];

fn ranks(draft: &mut Draft, values: Values) -> Applied {
    const { assert!(MAX_RANKS == 4_194_304) };
    let count = values.count().ok().filter(|&count| count <= MAX_RANKS);
    let bad = || expected(values.raw(), "a number of ranks from 1 to 4194304");
    set(&mut draft.program.app.procs, count.ok_or_else(bad)?)
}

fn stdin(draft: &mut Draft, values: Values) -> Applied {
    let stdin = match values.text()? {
        "all" => Stdin::All,
        "none" => Stdin::None,
        rank => {
            Stdin::Rank(rank.parse::<Rank>().map_err(|_| expected(rank, "a rank, all or none"))?)
        }
    };
    set(&mut draft.stdin, stdin)
}

/// A time limit, of which zero means none.
fn limit(values: Values) -> Result<Option<Span>, BadValue> {
    Ok(Some(values.parse()?).filter(|&span| span != Span::ZERO))
}

fn bytes(text: &str) -> Result<u64, BadValue> {
    let upper = text.to_ascii_uppercase();
    let number = upper.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = upper[number.len()..].trim_end_matches('B').trim_end_matches('I');
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == unit);
    let size = number.trim().parse::<f64>().ok().zip(power);
    let size = size.map(|(number, power)| (number * 1024_f64.powi(power as i32)) as u64);
    size.filter(|&size| size > 0).ok_or_else(|| expected(text, "a size such as 512M or 2G"))
}

fn stop_after(draft: &mut Draft, values: Values) -> Applied {
    let step = crate::context::variant::<Step>(values.text()?);
    set(&mut draft.spec.stop_after, step.map_err(|error| BadValue::Unparsed(error.into()))?)
}

/// Reads `FIRST-LAST`, or one port.
pub fn port_range(text: &str) -> Result<RangeInclusive<u16>, BadValue> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = first.parse::<u16>().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    ports.filter(|ports| !ports.is_empty()).ok_or(expected(text, "a range such as 7000-7100"))
}

fn xterm(draft: &mut Draft, values: Values) -> Applied {
    let text = values.text()?;
    draft.spec.debug.xterm_hold = text.ends_with('!');
    draft.spec.debug.xterm = match text.trim_end_matches('!') {
        "all" | "-1" => (0..MAX_RANKS).into(),
        ranks => ranks.parse().map_err(|_| expected(text, "a list of ranks such as 0,4-7"))?,
    };
    Ok(())
}
