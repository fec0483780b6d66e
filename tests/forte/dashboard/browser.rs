//! Headless Chromium, driven over WebDriver.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::support::*;

const FLAGS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct Browser {
    session: String,
    _driver: Running,
}

/// ChromeDriver keeps connections open, so this goes through curl.
fn call(method: &str, url: &str, body: &Value) -> Finished {
    let mut curl = command("curl");
    curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "-X", method, url]);
    curl.args(["--json", &body.to_string()]).finish()
}

impl Browser {
    pub fn start(site: &Site) -> Self {
        let driver =
            site.command("chromedriver").arg("--port=0").env("HOME", site.path("")).start();
        let port: u16 = wait_for("ChromeDriver", || {
            let said = driver.stdout();
            said.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });
        let mut flags = FLAGS.to_vec();
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let url = format!("http://127.0.0.1:{port}/session");
        let made =
            call("POST", &url, &json!({"capabilities": {"alwaysMatch": wanted}})).ok().json();
        let session = format!("{url}/{}", made["value"]["sessionId"].as_str().unwrap());
        let browser = Self { session, _driver: driver };
        let screen = json!({"width": 1280, "height": 940, "deviceScaleFactor": 1, "mobile": false});
        browser.devtools("Emulation.setDeviceMetricsOverride", screen);
        let downloads = json!({"behavior": "allow", "downloadPath": site.path("")});
        browser.devtools("Browser.setDownloadBehavior", downloads);
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        call("POST", &format!("{}/{path}", self.session), &body).ok().json()["value"].take()
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    pub fn visit(&self, url: &str) {
        self.post("url", json!({"url": url}));
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until the element that `selector` finds shows `text`.
    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        let shown = format!("document.querySelector({})?.innerText", json!(selector));
        wait_until(&format!("{text:?} in {selector}"), || {
            self.evaluate(&shown).as_str().is_some_and(|shown| shown.contains(text))
        });
    }

    fn element(&self, selector: &str) -> String {
        self.sees(selector, "");
        let found = self.post("element", json!({"using": "css selector", "value": selector}));
        format!("element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector)), json!({}));
    }

    pub fn press(&self, selector: &str, keys: &str) {
        self.post(&format!("{}/value", self.element(selector)), json!({"text": keys}));
    }

    /// Uncaught exceptions, failed loads and breaches of the page's security policy.
    pub fn errors(&self) -> Value {
        self.post("se/log", json!({"type": "browser"}))
    }

    /// Saves the page in light and dark, if `SCREENSHOTS` names a directory for them.
    pub fn photograph(&self, name: &str) {
        let Some(directory) = std::env::var_os("SCREENSHOTS") else { return };
        for scheme in ["dark", "light"] {
            let feature = json!({"name": "prefers-color-scheme", "value": scheme});
            self.devtools("Emulation.setEmulatedMedia", json!({"features": [feature]}));
            // The rank grid takes the new colours at its next refresh.
            std::thread::sleep(std::time::Duration::from_millis(1500));
            let png = self.devtools("Page.captureScreenshot", json!({}))["data"].take();
            let file = std::path::Path::new(&directory).join(format!("{name}-{scheme}.png"));
            std::fs::write(file, BASE64_STANDARD.decode(png.as_str().unwrap()).unwrap()).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        call("DELETE", &self.session, &json!({}));
    }
}
