use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// Cargo builds it for the decoder's own tests.
pub fn decoder() -> Command {
    let path = Path::new(env!("CARGO_BIN_EXE_cases")).with_file_name("pollcatch-decoder");
    assert!(path.exists(), "build the decoder first: cargo build -p pollcatch-decoder");
    Command::new(path)
}

pub fn program() -> Command {
    let runner = std::env::var("TEST_RUNNER").unwrap_or_default();
    let program = std::env::var_os("TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_cases").into());
    let mut words = runner.split_whitespace().map(PathBuf::from).chain([program.into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// The scenes, built without pollcatch.
pub fn plain() -> String {
    std::env::var("TEST_PLAIN").unwrap_or(env!("CARGO_BIN_EXE_plain").into())
}

/// Builds a C program of this folder, and returns its path.
pub fn compile(dir: &tempfile::TempDir, source: &str, flags: &[String]) -> PathBuf {
    let (program, source) =
        (dir.path().join("program"), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(source));
    Ran::from(Command::new("cc").arg(source).args(flags).arg("-o").arg(&program).output().unwrap()).says(0, &[]);
    program
}

#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Ran {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ran { status: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }
}

impl Ran {
    /// Checks the status, and that the two outputs together hold each part.
    #[track_caller]
    pub fn says(&self, status: i32, parts: &[&str]) -> &Ran {
        let has = |part: &&str| self.out.contains(part) || self.err.contains(part);
        assert!(
            self.status == Some(status) && parts.iter().all(has),
            "{parts:?}, {status}, in {:?}\n{}{}",
            self.status,
            self.out,
            self.err
        );
        self
    }
}

/// A scene that has run, in a folder of its own.
pub struct Scene {
    pub dir: tempfile::TempDir,
    pub ran: Ran,
}

pub fn record(arguments: &str) -> Scene {
    let scene = record_with(program().args(arguments.split(' ')));
    scene.ran.says(0, &[]);
    scene
}

pub fn record_with(command: &mut Command) -> Scene {
    let dir = tempfile::tempdir().unwrap();
    Scene { ran: command.current_dir(&dir).output().unwrap().into(), dir }
}

pub fn decode(dir: &Path, arguments: &str) -> Ran {
    let debug = std::env::var_os("TEST_DEBUG").into_iter().flat_map(|file| ["--debug".into(), file]);
    decoder().args(arguments.split(' ')).args(debug).current_dir(dir).output().unwrap().into()
}

impl Scene {
    pub fn decode(&self, arguments: &str) -> Ran {
        decode(self.dir.path(), arguments)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Vec<Value> {
        let ran = self.decode(&format!("{arguments} --json"));
        ran.says(0, &[]).out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        self.json("report .").remove(0)
    }
}

/// The file and the line of the scenes that ends with this comment.
pub fn marked(mark: &str) -> (String, u64) {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/scenes")).unwrap().map(Result::unwrap);
    let find = |file: std::fs::DirEntry| {
        let line = std::fs::read_to_string(file.path())
            .unwrap()
            .lines()
            .position(|line| line.ends_with(&format!("// {mark}")))?;
        Some((format!("src/scenes/{}", file.file_name().display()), line as u64 + 1))
    };
    files.into_iter().find_map(find).unwrap_or_else(|| panic!("no line is marked {mark:?}"))
}

pub fn is_at(place: &Value, mark: &str) -> bool {
    let (file, line) = marked(mark);
    place["file"].as_str().is_some_and(|found| found.ends_with(&file)) && place["line"] == line
}

/// The item of a list that is at this mark.
#[track_caller]
pub fn at<'a>(list: &'a Value, mark: &str) -> &'a Value {
    let found = list.as_array().into_iter().flatten().find(|place| is_at(place, mark));
    let places = || {
        list.as_array()
            .into_iter()
            .flatten()
            .map(|place| format!("{} {}:{}", place["function"], place["file"], place["line"]))
    };
    found
        .unwrap_or_else(|| panic!("nothing is at {mark:?}, {:?}, in {:#?}", marked(mark), places().collect::<Vec<_>>()))
}

#[track_caller]
pub fn millis(nanos: &Value) -> u64 {
    nanos.as_u64().unwrap() / 1_000_000
}

#[track_caller]
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_so() {
        assert!(start.elapsed().as_secs() < 60, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}
