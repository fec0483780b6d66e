//! The HTTP interface, as `curl` and scripts see it.

mod clients;
mod description;
mod events;
mod jobs;
mod operations;
mod refusals;
mod tokens;

use serde_json::{Value, json};

use crate::support::*;

/// A job whose ranks run `script` in the site's directory, with `forte` on their `PATH`.
pub fn job(site: &Site, procs: u32, script: &str) -> Value {
    let programs = std::path::Path::new(FORTE).parent().unwrap().display();
    let env = json!({"PATH": format!("{programs}:/usr/bin:/bin"), MARK: site.path("").components().as_path()});
    json!({"apps": [{"argv": ["sh", "-c", script], "procs": procs}], "cwd": site.path(""), "env": env})
}

/// Submits a job, and gives its path.
#[track_caller]
pub fn submit(http: &Http, job: &Value) -> String {
    format!("/v1/jobs/{}", http.post("/v1/jobs", job).is(201)["id"])
}

/// A script that ends once the file `go` exists.
pub const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

/// Waits until the object at `path` passes `test`, and gives it.
#[track_caller]
pub fn until(http: &Http, path: &str, test: impl Fn(&Value) -> bool) -> Value {
    wait_for(path, || Some(http.get(path).ok()).filter(&test))
}

/// Waits until a job is in this state.
#[track_caller]
pub fn until_state(http: &Http, job: &str, state: &str) -> Value {
    until(http, job, |job| job["state"] == state)
}

/// Waits for a job's end.
#[track_caller]
pub fn ended(http: &Http, job: &str) -> Value {
    http.get(&format!("{job}?wait=true")).ok()
}

/// One field of each row in a page's list.
#[track_caller]
pub fn listed(page: &Value, list: &str, field: &str) -> Value {
    column(page[list].as_array().unwrap(), field)
}
