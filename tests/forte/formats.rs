//! What earlier releases stored, in `tests/data/stored`. Every later one must open it whole.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::support::*;

fn recordings() -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/stored"));
    let paths = entries.unwrap().map(|entry| entry.unwrap().path());
    let found: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(!found.is_empty());
    found
}

/// Whether `now` says all that `then` did. Later releases may add fields.
fn says_all_of(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| says_all_of(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len()
                && now.iter().zip(then).all(|(now, then)| says_all_of(now, then))
        }
        _ => now == then,
    }
}

fn assert_answers(site: &Site, recording: &Path, is_asked: impl Fn(&str) -> bool) {
    let values = |text: &str| -> Value {
        serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap).collect()
    };
    for answer in fs::read_dir(recording.join("answers")).unwrap().map(Result::unwrap) {
        let question =
            answer.file_name().into_string().unwrap().replace('_', " ").replace('%', "/");
        if is_asked(&question) {
            let asking = format!("--cluster cluster --json {question}");
            let now = site.forte(&asking).finish().ok().stdout;
            let then = fs::read_to_string(answer.path()).unwrap();
            assert!(says_all_of(&values(&now), &values(&then)), "{question}:\n{now}\nwas:\n{then}");
        }
    }
    // It also goes on from there.
    for segment in ["early", "late"] {
        site.forte(&format!("--cluster cluster kv increment {segment}/count")).finish().ok();
        site.forte(&format!("--cluster cluster trigger wait {segment}/armed")).finish().ok();
    }
    assert_eq!(site.forte("--cluster cluster run --detach -n 1 true").finish().ok().stdout, "8\n");
}

#[test]
fn every_recorded_cluster_opens_whole() {
    for recording in recordings() {
        let site = Site::standalone();
        site.command("cp").arg("-r").arg(recording.join("cluster")).arg(".").finish().ok();
        site.command("chmod").args(["-R", "go=", "cluster"]).finish().ok();
        site.forte("cluster up cluster").finish().ok();
        assert_answers(&site, &recording, |_| true);
    }
}

#[test]
fn every_recorded_backup_restores_whole() {
    for recording in recordings() {
        let site = Site::standalone();
        let mut restore = site.forte("cluster restore --ports 2080-2089 --retain-age 1000years");
        restore.arg(recording.join("backup")).arg("cluster").finish().ok();
        assert_answers(&site, &recording, |question| !question.starts_with("logs"));
    }
}
