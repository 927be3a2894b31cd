use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

/// A process that does not outlive its test.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Process {
    /// Starts a service in this folder, and returns its address. Its stderr goes to the file `log`.
    pub fn serve(command: &mut Command, dir: &Path) -> (Process, String) {
        let log = std::fs::File::create(dir.join("log")).unwrap();
        let mut process = command.current_dir(dir).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (Process(process), address)
    }

    pub fn terminate(mut self) {
        assert!(Command::new("kill").arg(self.0.id().to_string()).status().unwrap().success());
        assert!(self.0.wait().unwrap().success());
    }
}

pub fn free_address() -> String {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub fn get(address: &str, path: &str, request_id: &str) -> Option<String> {
    let agent = ureq::Agent::new_with_config(ureq::Agent::config_builder().proxy(None).build());
    let request = agent.get(format!("http://{address}{path}")).header("x-request-id", request_id);
    request.call().ok()?.body_mut().read_to_string().ok()
}

#[track_caller]
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !done() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn decoder(dir: &Path, arguments: &str) -> Output {
    Command::new("pollcatch-decoder").args(arguments.split(' ')).current_dir(dir).output().unwrap()
}

pub fn json(dir: &Path, arguments: &str) -> Vec<Value> {
    let output = decoder(dir, arguments);
    assert!(output.status.success(), "{output:?}");
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

/// Whether a cause of the report leads with the line of `source` that ends with `mark`.
pub fn blames(report: &Value, source: &str, mark: &str) -> bool {
    let line = source.lines().position(|line| line.ends_with(mark)).unwrap() + 1;
    let is_there = |cause: &Value| cause["line"] == line && cause["file"].as_str().unwrap().starts_with("src/bin/");
    report["causes"].as_array().unwrap().iter().any(is_there)
}
