//! The safe `execute`.

use crate::support::*;
use asprof::{Config, ErrorKind, Profiler, Status};
use std::fs;

/// Commands that crash, hang, mislead or destroy when the library gets them, each with a word of its error.
pub const DANGEROUS: &[(&str, &str)] = &[
    ("start,jfrsync,file=b.jfr", "jfrsync"),
    ("dump,collapsed,include", "include"),
    ("start,wall=10ms,signal=9,file=b.jfr", "signal=9"),
    ("start,wall=10ms,signal=32,file=b.jfr", "signal=32"),
    ("start,event=ctimer,signal=11,file=b.jfr", "signal=11"),
    ("start,cpu,wall=10ms,signal=27,file=b.jfr", "different signals"),
    ("start,wall=10ms,filter=1-2147483647,file=b.jfr", "filter"),
    ("start,wall=10ms,filter=20-10,file=b.jfr", "filter"),
    ("start,begin=malloc,end=free,file=b.jfr", "begin"),
    ("start,event=malloc,file=b.jfr", "malloc"),
    ("start,event=context-switches,interval=1,file=b.jfr", "context-switches"),
    ("start,event=cpu,interval=1ns,file=b.jfr", "cpu"),
    ("start,wall=1.5ms,file=b.jfr", "wall=1.5ms"),
    ("start,wall=1h,file=b.jfr", "wall=1h"),
    ("start,wall=-5,file=b.jfr", "wall=-5"),
    ("start,wall=010ms,file=b.jfr", "leading 0"),
    ("start,jstackdepth=2000000000,file=b.jfr", "jstackdepth"),
    ("start,loop=1s,file=b.jfr", "loop"),
    ("start,file=b.txt", "JFR"),
    ("start,cstack=dwraf,file=b.jfr", "dwarf"),
    ("start,file=%{NO_SUCH_VARIABLE}.jfr", "not set"),
    ("status,file=a.jfr", "overwrite"),
    ("status,log=a.jfr", "log"),
    ("dump,collapsed,file=a.jfr", "destroy"),
    ("stop,collapsed,file=./a.jfr", "destroy"),
    ("stop,file=other.jfr", "start"),
    ("STOP", "STOP"),
    ("stop,start", "two actions"),
    ("stop\0", "NUL"),
    ("frobnicate", "frobnicate"),
    ("", "no action"),
];

#[test]
fn dangerous_commands_are_refused_by_name_and_harm_no_recording() {
    isolated(|| {
        let profiler = Profiler::load().unwrap();
        let recording = profiler.start(&Config::new("a.jfr")).unwrap();
        for (command, word) in DANGEROUS {
            let error = profiler.execute(command).expect_err(command);
            assert!(
                matches!(error.kind(), ErrorKind::Refused | ErrorKind::InvalidInput | ErrorKind::Unsupported),
                "{command}: {error}"
            );
            assert!(error.to_string().contains(word), "{command}: {error}");
        }
        recording.stop().unwrap();
        assert_eq!((chunks("a.jfr", |_| {}), count_entries(".")), (1, 1));
    });
}

#[test]
fn upstreams_commands_work() {
    isolated_with(&[("TAG", "x,y".as_ref())], || {
        let run = |command: &str| Profiler::load().unwrap().execute(command).expect(command);
        assert_eq!(run("status"), "Profiler is not active\n");
        assert!(run("list").contains("itimer"));
        assert_eq!(
            run("start,event=cpu,interval=5ms,wall=10ms,jfr,cstack=dwarf,file=%p-%{TAG}-100%%.jfr"),
            "Profiling started\n"
        );
        planted_spin(ms(50));
        run("dump,jfr");
        assert!(run("stop").starts_with("Profiling stopped"));
        run("resume,wall=10ms,file=%p-%{TAG}-100%%.jfr");
        run("stop,file=%p-%{TAG}-100%%.jfr");
        assert_eq!(chunks(format!("{}-x,y-100%.jfr", std::process::id()), |_| {}), 3);

        run("start,event=ctimer,interval=5ms");
        planted_spin(ms(100));
        assert!(run("dump,flat=5,traces=2").contains("planted_spin"));
        assert!(!run("dump,collapsed,exclude=*planted_spin*").contains("planted_spin"));
        assert_eq!(run("stop,file=out.html,title=<b>"), "");
        assert!(fs::read_to_string("out.html").unwrap().contains("&#60;b&#62;"));
        assert_eq!(Profiler::load().unwrap().execute("stop").unwrap_err().kind(), ErrorKind::NotRunning);
    });
}

#[test]
fn the_unchecked_variant_passes_what_is_refused_and_logs_to_stderr() {
    let ended = isolated(|| {
        let profiler = Profiler::load().unwrap();
        // SAFETY: an unknown option only warns, and `timeout` only stops the recording.
        unsafe { profiler.execute_unchecked("start,event=ctimer,timeout=1,frobnicate,file=a.jfr") }.unwrap();
        eventually("the timeout", || profiler.status().unwrap() == Status::Idle);
        assert_eq!(chunks("a.jfr", |_| {}), 1);
    });
    assert!(ended.stderr.contains("Unknown argument: frobnicate"), "{}", ended.stderr);
}
